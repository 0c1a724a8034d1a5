"""TLS, bearer tokens, socket modes, and what a caller cannot make the server do."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.support.certificates import Pki
from tests.support.reference import user
from tests.support.servers import ServerProcess, refused, run_command, text_of
from tokenwire import Client, TokenwireError
from tools.ports import free_port

BAD_TOKEN = ("UNAUTHENTICATED", "BAD_TOKEN")


def secure_client(target, trusted, identity=None):
    pair = (identity.key.read_bytes(), identity.cert.read_bytes()) if identity else ()
    credentials = grpc.ssl_channel_credentials(trusted.ca.read_bytes(), *pair)
    return Client(target, credentials=credentials, options=[("grpc.use_local_subchannel_pool", 1)])


def connects(client):
    with client:
        try:
            return client.health()
        except TokenwireError:
            return False


def test_a_certificate_rotates_under_an_open_stream(scripted, tmp_path, caplog):
    old, new = Pki(tmp_path / "old"), Pki(tmp_path / "new")
    target, second_port = (f"127.0.0.1:{free_port()}" for _ in range(2))
    settings = {"listen": (target, second_port), "tls_cert": str(old.cert), "tls_key": str(old.key)}
    model, _ = scripted(settings=settings)
    assert not connects(Client(target))
    with secure_client(target, old) as client:
        model.runner.pause()
        with ThreadPoolExecutor(1) as pool:
            stream = client.generate("Go", max_tokens=3)
            head = pool.submit(next, stream)
            model.runner.allow_step()

        old.cert.write_bytes(new.cert.read_bytes())
        assert connects(secure_client(target, old))
        assert not connects(secure_client(target, new))
        assert caplog.text.count("is not the key of") == 1
        old.key.unlink()
        assert connects(secure_client(target, old))
        old.key.write_bytes(new.key.read_bytes())
        assert connects(secure_client(target, new))
        assert connects(secure_client(second_port, new))
        assert not connects(secure_client(target, old))

        model.runner.resume()
        assert text_of([head.result(), *stream]) == "aaa"


def test_mutual_tls_with_the_command_line_and_a_rotating_authority(gguf, tmp_path, socket_path):
    ours, caller = Pki(tmp_path / "server", "model.test"), Pki(tmp_path / "caller", "caller.test")
    stranger = Pki(tmp_path / "stranger", "caller.test")
    flags = ("--tls-cert", ours.cert, "--tls-key", ours.key, "--tls-client-ca", caller.ca)
    with ServerProcess(
        gguf, *flags, "--listen=127.0.0.1:0", listen=f"unix:{socket_path}"
    ) as server:

        def probe(identity):
            options = ("--target", server.target, "--ca-cert", ours.ca, "--server-name=model.test")
            if identity:
                options += ("--client-cert", identity.cert, "--client-key", identity.key)
            return run_command("health", "--service=liveness", *options).returncode

        assert (probe(caller), probe(stranger), probe(None)) == (0, 1, 1)
        caller.ca.write_bytes(stranger.ca.read_bytes())
        assert (probe(caller), probe(stranger)) == (1, 0)
        assert run_command("health", "--target", f"unix:{socket_path}").returncode == 0


def test_bad_security_settings_are_named_at_start(gguf, tmp_path, fails_to_start, socket_path):
    one, other = Pki(tmp_path / "one"), Pki(tmp_path / "other")
    empty, spaced = tmp_path / "empty", tmp_path / "spaced"
    empty.write_text("# none yet\n")
    spaced.write_text("good\nBearer hunter2\n")
    pair = ("--tls-cert", one.cert, "--tls-key", one.key)
    for flags, complaint in [
        (pair[:2], "needs both"),
        (("--tls-client-ca", one.ca), "needs both"),
        ((*pair[:3], other.key), "is not the key of"),
        ((*pair[:3], empty), "is not a PEM key"),
        ((*pair[:3], tmp_path / "absent"), "No such file"),
        ((*pair, "--tls-client-ca", empty), "holds no PEM certificate"),
        (("--token-file", empty), "holds no token"),
        (("--token-file", spaced), "line 2 is not a token"),
        (("--socket-mode", "rw"), "expected octal"),
    ]:
        line = fails_to_start(gguf, *flags)
        assert complaint in line
        assert "hunter2" not in line
    assert "takes no TLS" in fails_to_start(gguf, *pair, listen=f"unix:{socket_path}")


def test_tokens_guard_every_rpc_but_health_and_follow_their_file(scripted, tmp_path):
    file = tmp_path / "tokens"
    file.write_bytes("\ufeff# billing\r\nalpha\r\n\r\n  beta  ".encode())
    _, server = scripted(settings={"token_file": str(file)})

    def admitted(token):
        calls = (
            lambda: client.complete("a", max_tokens=1),
            lambda: list(client.generate("a", max_tokens=1)),
            lambda: client.tokenize("a"),
            lambda: client.detokenize([300]),
            lambda: client.get_model(),
        )
        outcomes = set()
        with Client(server.target, token=token) as client:
            assert client.health()
            for call in calls:
                try:
                    outcomes.add(bool(call()))
                except TokenwireError as error:
                    outcomes.add((error.code.name, error.reason) != BAD_TOKEN and error)
        [outcome] = outcomes
        return outcome

    assert [admitted(token) for token in ("alpha", "beta")] == [True, True]
    assert [admitted(token) for token in (None, "alph", "alphaa", "#")] == [False] * 4
    with pytest.raises(grpc.RpcError) as caught:
        ProtoReflectionDescriptorDatabase(server.channel).get_services()
    assert caught.value.code() is grpc.StatusCode.UNAUTHENTICATED
    info = ("info", "--target", server.target)
    assert run_command(*info, "--token-file", file).returncode == 0
    assert run_command(*info, env={"TOKENWIRE_TOKEN": "beta"}).returncode == 0
    assert "UNAUTHENTICATED" in run_command(*info).stderr

    file.write_text("gamma\n")
    assert (admitted("alpha"), admitted("gamma")) == (False, True)
    file.unlink()
    assert (admitted(None), admitted("gamma")) == (False, False)
    file.write_text("")
    assert (admitted(None), admitted("gamma")) == (False, False)
    # An exec probe inherits the server's variables, and must not fail because of the token file.
    file.unlink()
    probe = run_command(
        "health", "--target", server.target, env={"TOKENWIRE_TOKEN_FILE": str(file)}
    )
    assert probe.returncode == 0


@pytest.mark.parametrize(("settings", "mode"), [({}, 0o660), ({"socket_mode": "0606"}, 0o606)])
def test_a_socket_has_the_stated_mode(scripted, settings, mode):
    _, server = scripted(settings=settings)
    assert stat.S_IMODE(os.stat(server.target.removeprefix("unix:")).st_mode) == mode


def test_no_field_is_taken_as_a_path_or_a_template(scripted, tmp_path):
    _, server = scripted(
        chat_template="{% for m in messages %}{{ m.name }}{{ m.content }}{% endfor %}"
    )
    code = "{{ 6 * 7 }}{% include 'secret' %}"
    chat = [{**user(code)[0], "name": code}]
    assert server.client.tokenize(messages=chat).text == code * 2
    for field, reason in (("adapter", "UNKNOWN_ADAPTER"), ("model", "UNKNOWN_MODEL")):
        with refused("NOT_FOUND", reason):
            server.client.complete("a", **{field: str(tmp_path)})
