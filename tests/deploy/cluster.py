"""A real Kubernetes API server and its controllers on loopback. It has no node, so no pod runs."""

import json
import subprocess

import trustme

from tests.support.servers import eventually, run_command
from tools.ports import free_port


class ControlPlane:
    def __init__(self, stack, folder, program):
        self._stack, self._folder, self._processes = stack, folder, []
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        identity = authority.issue_cert("127.0.0.1")
        identity.cert_chain_pems[0].write_to_path(folder / "cert.pem")
        identity.private_key_pem.write_to_path(folder / "key.pem")
        (folder / "tokens.csv").write_text("test,test,test,system:masters\n")
        store, peer, port = f"http://127.0.0.1:{free_port()}", free_port(), free_port()
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.pem"}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": "test"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "config").write_text(json.dumps(config))
        own = (f"--kubeconfig={folder}/config", f"--cache-dir={folder}/cache")
        self._kubectl = [program("kubernetes-client", "kubectl"), *own]

        self._start(
            program("etcd"),
            *(f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
            f"--listen-peer-urls=http://127.0.0.1:{peer}",
        )
        self._start(
            program("kubernetes-server", "kube-apiserver"),
            *(f"--etcd-servers={store}", "--bind-address=127.0.0.1", f"--secure-port={port}"),
            *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *("--tls-cert-file=cert.pem", "--tls-private-key-file=key.pem"),
            *("--token-auth-file=tokens.csv", "--service-account-issuer=test"),
            "--authorization-mode=RBAC",
            *("--service-account-key-file=key.pem", "--service-account-signing-key-file=key.pem"),
        )
        self.wait_for(lambda: not self.kubectl("get", "--raw=/readyz").returncode)
        self._start(
            program("kubernetes-server", "kube-controller-manager"),
            *("--kubeconfig=config", "--secure-port=0", "--leader-elect=false"),
            "--controllers=deployment,replicaset,serviceaccount,disruption,horizontalpodautoscaling",
        )

    def kubectl(self, *arguments):
        return run_command(*arguments, command=self._kubectl)

    def get(self, namespace, kind):
        return json.loads(self.kubectl("get", kind, "-n", namespace, "-o=json").stdout)["items"]

    def define(self, group, kind):
        """Stand in for another project's CRD, with one that takes any fields."""
        plural = f"{kind.lower()}s"
        schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        version = {"name": "v1", "served": True, "storage": True}
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {
                "name": f"{plural}.{group}",
                "annotations": {"api-approved.kubernetes.io": "unapproved"},
            },
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{**version, "schema": {"openAPIV3Schema": schema}}],
            },
        }
        file = self._folder / f"{plural}.json"
        file.write_text(json.dumps(definition))
        assert not self.kubectl("apply", "-f", file).returncode
        self.wait_for(lambda: not self.kubectl("get", plural).returncode)

    def wait_for(self, condition):
        def checked():
            for log, process in self._processes:
                assert process.poll() is None, log.read_text()[-2000:]
            return condition()

        return eventually(checked)

    def _start(self, program, *arguments):
        log = self._folder / f"{program.name}.log"
        with log.open("wb") as file:
            process = subprocess.Popen([program, *arguments], cwd=self._folder, stderr=file)
        self._processes.append((log, process))
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
