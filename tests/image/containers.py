"""The image as a running server, on either builder, with models and a token file at /models."""

import json
import secrets
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.servers import START_TIMEOUT, TIMEOUT, Endpoint, eventually, run_command
from tokenwire import Client
from tools.image import IMAGE, builder
from tools.ports import free_port

TOKEN = "a-test-token"
_QUICK = [("grpc.initial_reconnect_backoff_ms", 100)]


def image_config():
    if builder() == "docker":
        [image] = json.loads(subprocess.check_output(["docker", "inspect", IMAGE]))
        return image | image["Config"]  # Podman keeps the health check outside `Config`.
    description = subprocess.check_output(["buildah", "inspect", "--type=image", IMAGE])
    return json.loads(description)["Docker"]["config"]


class Container(Endpoint):
    """A running container, whose `process` exits with the container's status.

    `cache` is the folder for /cache. Without one, /cache is empty and read-only.
    """

    def __init__(self, models, cache, *, http=False, **variables):
        self._scratch = tempfile.TemporaryDirectory()
        self._log, empty = Path(self._scratch.name, "log"), Path(self._scratch.name, "empty")
        empty.mkdir()
        self._name, port = f"tokenwire-test-{secrets.token_hex(4)}", free_port()
        self.http_port, options = free_port(), [f"--volume={models}:/models:ro"]
        options += [f"--volume={cache}:/cache" if cache else f"--volume={empty}:/cache:ro"]
        variables = {"TOKENWIRE_TOKEN_FILE": "/models/tokens", **variables}
        options += [f"--env={name}={value}" for name, value in variables.items()]
        if builder() == "docker":
            options += ["--read-only", "--cap-drop=ALL", f"--publish=127.0.0.1:{port}:50051"]
            options += [f"--publish=127.0.0.1:{self.http_port}:8000"]
            arguments = ["serve", "--http-listen", "0.0.0.0:8000"] * http
            command = ["docker", "run", f"--name={self._name}", *options, IMAGE, *arguments]
            self._execute = ["docker", "exec", self._name]
        else:
            subprocess.run(["buildah", "from", f"--name={self._name}", IMAGE], check=True)
            # buildah has no --read-only, but the user could write to no other folder of the root.
            options += [f"--volume={empty}:{folder}:ro" for folder in ("/tmp", "/var/tmp")]
            # The container has no network of its own, and `buildah run` does not read the entry
            # point.
            options += [f"--env=TOKENWIRE_{name}=127.0.0.1:{port}" for name in ("LISTEN", "TARGET")]
            self._execute = ["buildah", "run", *options, self._name, "--"]
            config = image_config()
            command = [*self._execute, *config["Entrypoint"], *config["Cmd"]]
            command += ["--http-listen", f"127.0.0.1:{self.http_port}"] * http
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=log)
        self.connect(f"127.0.0.1:{port}")
        self.client.close()
        self.client = Client(self.target, token=TOKEN, resume_attempts=0, options=_QUICK)

    @property
    def log(self):
        return self._log.read_text()

    def wait_until_ready(self):
        eventually(lambda: self.is_ready() or self.process.poll() is not None, START_TIMEOUT)
        assert self.process.poll() is None

    def execute(self, *command):
        return run_command(*command, command=self._execute)

    def mapped_files(self):
        """Return the text of the server's /proc/PID/maps."""
        if builder() == "docker":
            return self.execute("cat", "/proc/1/maps").stdout
        return Path(f"/proc/{self._first_process().pid}/maps").read_text()

    def terminate(self):
        """Send SIGTERM to the container's first process, and to no other."""
        if builder() == "docker":
            run_command("kill", "--signal=TERM", self._name, command=["docker"])
            return
        # If buildah got the signal, it would kill the container.
        with suppress(psutil.NoSuchProcess):
            if first := self._first_process():
                first.terminate()

    def _first_process(self):
        # buildah's own processes all bear its name.
        family = psutil.Process(self.process.pid).children(recursive=True)
        return next((p for p in family if "buildah" not in p.cmdline()[0]), None)

    def stop(self):
        self.process.terminate()
        self.process.wait(TIMEOUT)
        # pytest shows this if the test has failed.
        print(f"{self._name} logged:\n{self.log[-2000:]}")
        force = ["--force", "--volumes"] if builder() == "docker" else []
        subprocess.run([builder(), "rm", *force, self._name], check=True)
        self._scratch.cleanup()
