"""A server that could be more open than its operator means refuses to start."""

import os
import re

import pytest

from tests.support.certificates import Pki
from tests.support.servers import run_command
from tokenwire.cli import main
from tokenwire_server.app.command import serve
from tokenwire_server.app.variables import check_variables
from tokenwire_server.core.errors import StartupError
from tokenwire_server.security.guards import Guards
from tokenwire_server.settings import Settings

# `Guards` binds nothing, and a refused command ends before it binds, so tests stay on loopback.
OPEN = "0.0.0.0:0"
FIXES = ("--token-file", "--tenants", "--tls-client-ca", "--tenant-header", "--allow-anonymous")
UNLOADABLE = ("absent:loop", "--backend=python")


@pytest.fixture
def ways(tmp_path):
    """Give the settings of each way to tell callers apart."""
    pki = Pki(tmp_path)
    (tmp_path / "tokens").write_text("alpha\n")
    (tmp_path / "tenants").write_text('tenants.a.tokens = ["alpha"]\n')
    return [
        {"token_file": str(tmp_path / "tokens")},
        {"tenants": str(tmp_path / "tenants")},
        {"tenant_header": "x-tenant"},
        {"tls_cert": str(pki.cert), "tls_key": str(pki.key), "tls_client_ca": str(pki.ca)},
    ]


@pytest.fixture
def check(monkeypatch):
    """Give a function that checks a command line and its variables, as `serve` does."""

    def run(variables, *flags):
        monkeypatch.setattr(os, "environ", variables)
        root = main.make_context("tokenwire", ["serve"])
        check_variables(serve.make_context("serve", ["model", *flags], parent=root))

    return run


def test_an_open_port_is_refused_before_the_model_loads(fails_to_start, tmp_path):
    pki = Pki(tmp_path)
    for line in (
        fails_to_start(*UNLOADABLE, listen=OPEN),
        fails_to_start(
            *(*UNLOADABLE, "--tls-cert", pki.cert, "--tls-key", pki.key),
            env={"TOKENWIRE_HTTP_LISTEN": OPEN, "TOKENWIRE_ALLOW_ANONYMOUS": "false"},
        ),
    ):
        assert f"listen {OPEN} would serve anyone" in line
        assert all(fix in line for fix in FIXES)


@pytest.mark.parametrize("flag", ["listen", "http_listen"])
@pytest.mark.parametrize("address", [OPEN, "[::]:0", "0:0", "192.0.2.1:0"])
def test_each_address_beyond_loopback_needs_a_way_to_tell_callers_apart(ways, flag, address):
    addresses = {flag: ("127.0.0.1:0", address)}
    with pytest.raises(StartupError, match=re.escape(f"listen {address} would serve anyone")):
        Guards(Settings(model="m", **addresses))
    for way in (*ways, {"allow_anonymous": True}):
        assert Guards(Settings(model="m", **addresses, **way))


def test_loopback_sockets_and_the_metrics_port_need_nothing():
    local = ("127.0.0.2:0", "localhost:0", "[::1]:0", "unix:socket")
    assert Guards(Settings(model="m", listen=local, http_listen=local, metrics_listen=OPEN))


def test_anonymous_callers_contradict_each_way(ways):
    for way in ways:
        with pytest.raises(StartupError, match="--allow-anonymous contradicts --"):
            Guards(Settings(model="m", allow_anonymous=True, **way))


@pytest.mark.parametrize(
    "name", ["Authorization", "x-api-key", "x tenant", "x-tenant:", "x-id-bin", "--log-format"]
)
def test_a_header_that_cannot_name_a_tenant_is_refused(name):
    with pytest.raises(StartupError, match=f"--tenant-header {name}"):
        Guards(Settings(model="m", tenant_header=name))


def test_the_command_refuses_an_empty_or_misspelt_variable(fails_to_start):
    empty = fails_to_start(*UNLOADABLE, env={"TOKENWIRE_TOKEN_FILE": ""})
    assert "TOKENWIRE_TOKEN_FILE is empty" in empty
    misspelt = fails_to_start(*UNLOADABLE, env={"TOKENWIRE_TOKENFILE": "hunter2"})
    assert misspelt.endswith("did you mean TOKENWIRE_TOKEN_FILE?")
    assert "hunter2" not in misspelt


@pytest.mark.parametrize("blank", ["", " "])
@pytest.mark.parametrize("flag", [*FIXES[:4], "--tls-cert", "--tls-key", "--socket-mode"])
def test_an_empty_value_is_refused_unless_a_flag_replaces_it(check, flag, blank):
    variable = "TOKENWIRE" + flag[1:].replace("-", "_").upper()
    with pytest.raises(StartupError, match=f"{variable} is empty"):
        check({variable: blank})
    with pytest.raises(StartupError, match=f"{flag} is empty"):
        check({}, flag, blank)
    check({variable: blank}, flag, "value")


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        *[(f"TOKENWIRE_{end}", "TOKEN_FILE") for end in ("TOKENS_FILE", "TOKNE_FILE", "TOKENS")],
        *[(name, "TOKEN_FILE") for name in ("tokenwire_token_file", "TOKENWIRE-TOKEN-FILE")],
        *[(f"{start}_TOKEN_FILE", "TOKEN_FILE") for start in ("TOKEN_WIRE", "TOKENWRIE")],
        *[(name, "TOKEN_FILE") for name in ("TOKENWIRE_TOKEN_FILE ", "TOKENWIRE__TOKEN_FILE")],
        ("TOKENWIRE_TOKEN_PATH", "TOKEN_FILE"),
        *[(f"TOKENWIRE_{end}", "TENANTS") for end in ("TENANT", "TENNANTS", "TENANTS_FILE")],
        ("TOKENWIRE_TENANTHEADER", "TENANT_HEADER"),
        *[(f"TOKENWIRE_{end}", "TLS_CLIENT_CA") for end in ("TLS_CLIENTCA", "CLIENT_CA")],
        *[(f"TOKENWIRE_{end}", "TLS_CERT") for end in ("SSL_CERT", "TSL_CERT", "TLS_CRT")],
        ("TOKENWIRE_ALLOW_ANON", "ALLOW_ANONYMOUS"),
        *[(f"TOKENWIRE_{end}", "") for end in ("API_KEY", "APIKEY", "AUTH", "PASSWORD", "MTLS")],
    ],
)
def test_a_variable_that_is_meant_to_guard_is_refused(check, name, meant):
    with pytest.raises(StartupError, match=f"^{name} is not a setting.*TOKENWIRE_{meant}"):
        check({name: "value"})


def test_the_variables_of_clients_kubernetes_and_other_programs_are_harmless(check, caplog):
    client = ("TOKEN", "TLS", "CA_CERT", "CLIENT_CERT", "CLIENT_KEY", "SERVER_NAME", "TARGET")
    injected = ("AUTH_SERVICE_HOST", "AUTH_SERVICE_PORT_TLS", "AUTH_PORT_443_TCP")
    others = ("TOKENIZERS_PARALLELISM", "TOKEN_FILE", "TOKEN_FILE_PATH", "HF_TOKEN", "SSL_CERT_DIR")
    check(dict.fromkeys([*(f"TOKENWIRE_{end}" for end in (*client, *injected)), *others], ""))
    assert not caplog.text
    check(dict.fromkeys(("TOKENWIRE_MAX_TOKEN", "TOKENWIRE_CACHE_TOKEN"), "1"))
    assert caplog.text.count("is ignored") == 2


def test_a_clients_token_gets_a_warning_unless_the_server_has_tokens(check, caplog):
    check({"TOKENWIRE_TOKEN": "hunter2"}, "--token-file", "tokens")
    assert not caplog.text
    check({"TOKENWIRE_TOKEN": "hunter2"})
    assert "TOKENWIRE_TOKEN is only for clients, and guards nothing here" in caplog.text


def test_the_hubs_library_reports_no_usage(tmp_path, monkeypatch):
    for name in ("HF_HUB_DISABLE_TELEMETRY", "DISABLE_TELEMETRY", "DO_NOT_TRACK"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "probe.py").write_text(
        "from huggingface_hub import constants\n"
        "raise RuntimeError(f'reports: {not constants.HF_HUB_DISABLE_TELEMETRY}')\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    flags = ("--backend=python", "--loop-text=delta", "--listen=127.0.0.1:0")
    assert "reports: False" in run_command("serve", "probe:loop", *flags).stderr
