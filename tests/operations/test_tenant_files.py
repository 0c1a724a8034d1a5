"""The token file and the tenants file: their mistakes at start, and their changes later."""

import codecs
import os

import pytest

from tests.support.callers import WatchedServer, bearer
from tokenwire_server.core.errors import StartupError
from tokenwire_server.security.guards import Guards
from tokenwire_server.settings import Settings

TENANTS = """\
[tenants.search]
tokens = [
  "kept",
  "revoked",
]
tokens_per_minute = 600

[tenants.batch]
tokens = ["other"]
"""
REVOKED = TENANTS.replace('  "revoked",\n', "")


def admitted(server):
    tokens = ("kept", "revoked", "other", "new")
    return {token for token in tokens if server.tenant(bearer(token)) != "BAD_TOKEN"}


def guards(tmp_path, content, **settings):
    (file := tmp_path / "tenants.toml").write_bytes(content)
    return Guards(Settings(model="m", tenants=str(file), adapters={"legal": "path"}, **settings))


def test_a_broken_token_file_keeps_only_the_tokens_that_are_still_in_it(scripted, tmp_path, caplog):
    (file := tmp_path / "tokens").write_text("kept\nrevoked\n")
    server = WatchedServer(scripted, token_file=file)
    kept = server.tenant(bearer("kept"))
    for content in [
        "# café\nkept\n".encode("latin-1"),
        b"kept\nBearer revoked\nnew\n",
        b"a note\n# revoked\nkept",
        b"kept\nrevoked # gone\n",
        b"kept\n# a page break\x0crevoked\n",
        "kept\nrevoked".encode("utf-16")[:-1],
    ]:
        file.write_bytes(content)
        assert admitted(server) == {"kept"}
        assert server.tenant(bearer("kept")) == kept
    file.unlink()
    assert admitted(server) == set()
    file.mkdir()
    assert admitted(server) == set()
    file.rmdir()
    file.write_text("new\nkept\n")
    assert admitted(server) == {"kept", "new"}
    assert caplog.text.count("line 1 is not UTF-8") == 1
    assert "revoked" not in caplog.text


def test_a_broken_tenants_file_keeps_its_limits_and_what_it_still_lists(scripted, tmp_path, caplog):
    (file := tmp_path / "tenants.toml").write_text(TENANTS)
    server = WatchedServer(scripted, tenants=file)
    search, both = server.tenant(bearer("kept")), {"kept", "other"}
    commented = TENANTS.replace('"revoked"', '# "revoked"')
    for text, expected in [
        (f"# café\n{REVOKED}", both),
        (f"{commented}stray words\n", both),
        (commented.replace("= 600", "= "), both),
        (commented.replace("= 600", "= -1").replace('"other"', '"other", "new"'), both),
        (REVOKED.replace("= 600", '= 600\nold_tokens = ["revoked"]'), both),
        (REVOKED.replace('"other"', '"other", "revoked"') + "share = 0", both),
        (f'{REVOKED}/*\n[tenants.search]\ntokens = ["revoked"]\n*/\n', both),
        (TENANTS.replace('"revoked"', '// "revoked"'), {"other"}),
        (REVOKED.replace("[tenants.batch]", "[tenants.batch"), {"kept"}),
        (REVOKED[:-5], {"kept"}),
        (f"{REVOKED}x = {'[' * 2000}", both),
    ]:
        file.write_bytes(text.encode("latin-1"))
        assert admitted(server) == expected, text
        assert "kept" not in expected or server.tenant(bearer("kept")) == search
    file.unlink()
    assert admitted(server) == set()
    file.write_text(REVOKED.replace("600", "60").replace("other", "new"))
    assert admitted(server) == {"kept", "new"}
    changed = server.tenant(bearer("kept"))
    assert (changed.id, changed.tokens_per_minute) == (search.id, 60)
    assert "line 6: tokens_per_minute must be" in caplog.text
    assert "revoked" not in caplog.text


def test_a_token_keeps_its_name_when_an_earlier_line_goes(scripted, tmp_path):
    (file := tmp_path / "tokens").write_text("revoked\nkept\n")
    server = WatchedServer(scripted, token_file=file)
    file.write_text("kept\nnew\nother\n")
    names = [server.tenant(bearer(token)).name for token in ("kept", "new", "other")]
    assert names == ["token-2", "token-2.2", "token-3"]


@pytest.mark.parametrize("line", ["[search]", "[tenants.a]", "search:", "---", "//old", ";old"])
def test_a_heading_or_a_foreign_comment_is_no_token(tmp_path, line):
    (file := tmp_path / "tokens").write_text(f"kept\n{line}\n")
    with pytest.raises(StartupError, match="line 2 looks like a heading or a comment"):
        Guards(Settings(model="any", token_file=str(file)))


@pytest.mark.parametrize("setting", ["token_file", "tenants"])
def test_a_pipe_is_refused_since_it_cannot_be_read_again(tmp_path, setting):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(StartupError, match="so it must be a file"):
        Guards(Settings(model="any", tenant_header="x-tenant", **{setting: str(pipe)}))


def test_a_header_keeps_its_limits_while_the_file_is_gone(scripted, tmp_path):
    (file := tmp_path / "tenants.toml").write_text("[tenants.search]\ntokens_per_minute = 600\n")
    server = WatchedServer(scripted, tenants=file, tenant_header="x-tenant")
    file.unlink()
    assert server.tenant(("x-tenant", "search")).tokens_per_minute == 600


@pytest.mark.parametrize(
    ("last_lines", "line", "cause"),
    [
        *[(f"share = {bad}", 5, "share must be") for bad in ("0", "-1", "nan", "inf", "true")],
        ('share = "3"', 5, "share must be"),
        *[(f"tokens_per_minute = {bad}", 5, "an integer") for bad in ("0", "1.5", '"60k"')],
        ("tokens_per_minute = 60,000", 5, "not valid TOML"),
        ('tokens = "hunter2"', 5, "a list of strings"),
        ("tokens = [12345]", 5, "a list of strings"),
        ("tokens = [hunter2]", 5, "not valid TOML"),
        ('tokens = ["hunter2', 5, "not valid TOML"),
        ("tokens = [\u201chunter2\u201d]", 5, "a left double quotation mark"),
        ("share =\xa03", 5, "a no-break space"),
        ('tokens = [""]', 5, "printable ASCII"),
        ('tokens = [\n  "fine",\n  "Bearer hunter2",\n]', 7, "printable ASCII"),
        ('tokens = [\n  "fine",\n  "hunter2",\n  "last",\n]', 7, "listed twice"),
        ("tokens = [\n  'fine',\n  'hunter2',\n]", 7, "listed twice"),
        ('token = ["hunter2"]', 5, "expected one of tokens, share"),
        ("hunter2 = 1", 5, "expected one of tokens, share"),
        ("x = { hunter2 = 1, hunter2 = 2 }", 5, "not valid TOML"),
        ("[tenants.hunter2]\n[tenants.hunter2]", 6, "twice"),
        ("[tenants.hunter2]", 3, "may not be a tenant's name"),
        ('adapters = ["legal", "hunter2"]', 5, "the server has legal"),
        ("share = 2\nshare = 3", 6, "not valid TOML"),
        ("[tenant.c]", 5, "expected a table such as"),
        ("[[tenants.c]]", 5, "expected a table such as"),
        ("[tenants.shop.test]", 5, "a name with a dot needs quotes"),
        ('[tenants.""]', 5, "a tenant's name"),
        (f"[tenants.{'c' * 257}]", 5, "a tenant's name"),
    ],
)
def test_a_mistake_is_refused_with_its_line_and_no_token(tmp_path, last_lines, line, cause):
    text = f'[tenants.a]\n# share = 0\ntokens = ["hunter2"]\n[tenants.b]\n{last_lines}\n'
    with pytest.raises(StartupError, match=rf"^--tenants \S+: line {line}\b.*{cause}") as caught:
        guards(tmp_path, text.encode())
    assert "hunter2" not in str(caught.value).partition(": ")[2]


def test_a_file_that_can_admit_no_one_or_shares_a_token_is_refused(tmp_path):
    with pytest.raises(StartupError, match="holds no token"):
        guards(tmp_path, b"[tenants.search]\nshare = 2\n")
    (tokens := tmp_path / "tokens").write_text("first\nkept\n")
    with pytest.raises(StartupError, match="token-2 of --token-file is in --tenants too"):
        guards(tmp_path, TENANTS.encode(), token_file=str(tokens))


def test_an_entry_that_no_call_can_reach_is_named(tmp_path, caplog):
    guards(tmp_path, f"{TENANTS}[tenants.mesh]\nshare = 2\n".encode(), tenant_header="x-tenant")
    assert "line 10: this tenant has no token" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + TENANTS.encode(),
        TENANTS.replace("\n", "\r\n").encode(),
        TENANTS.replace("\n", "\r\n").encode("utf-16"),
        b'tenants = { search = { tokens = ["kept"], tokens_per_minute = 600 } }',
    ],
)
def test_each_way_to_save_the_file_gives_the_same_tenant(tmp_path, content):
    tenant = guards(tmp_path, content).identify([bearer("kept")], ())
    assert (tenant.name, tenant.tokens_per_minute) == ("search", 600)
