"""Which tenant a call has, by its token, its certificate or a header, over gRPC and HTTP."""

import hashlib
import socket
from contextlib import ExitStack, closing
from functools import partial
from ipaddress import ip_address
from itertools import count

import grpc
import pytest
import trustme
from cryptography.x509 import DNSName, IPAddress, UniformResourceIdentifier
from grpc.experimental.session_cache import ssl_session_cache_lru

from tests.support.callers import Identity, WatchedServer, bearer
from tests.support.certificates import Pki, client_pem
from tests.support.http_client import Call
from tokenwire_server.core.tenants import ANONYMOUS

SPIFFE = "spiffe://mesh.test/ns/shop/sa/search"
TENANTS = """
[tenants.search]
tokens = ["s1", "s2"]
share = 3
tokens_per_minute = 60000
adapters = []

[tenants.batch]
tokens = ["b1"]
"""


def named(value):
    return ("x-tenant", value)


def all_differ(*values):
    return len(set(values)) == len(values)


@pytest.fixture
def file(tmp_path):
    def write(text, name="tenants.toml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


class MutualTls:
    def __init__(self, folder):
        self.ours = Pki(folder / "ours", "127.0.0.1", "model.test")
        self.theirs = Pki(folder / "theirs")
        self.settings = {"tls_cert": self.ours.cert, "tls_key": self.ours.key}
        self.settings["tls_client_ca"] = self.theirs.ca
        self._paths = (folder / f"{number}.pem" for number in count())

    def issue(self, *names, subject="CN=client", authority=None):
        pem = client_pem(authority or self.theirs.authority, subject, *names)
        (path := next(self._paths)).write_bytes(pem)
        return Identity(path, self.ours.ca)


@pytest.fixture
def tls(tmp_path):
    return MutualTls(tmp_path)


def test_a_server_that_checks_nothing_has_one_tenant(scripted):
    assert WatchedServer(scripted).tenant(bearer("any"), named("any")) == ANONYMOUS


def test_each_line_of_the_token_file_is_a_tenant_wherever_it_moves(scripted, file):
    server = WatchedServer(scripted, token_file=file("# shop\nalpha\n\nbeta\n", "tokens"))
    alpha, beta = server.tenant(bearer("alpha")), server.tenant(bearer("beta"))
    assert (alpha.name, beta.name) == ("token-2", "token-4")
    assert all_differ(alpha.id, beta.id, "")
    assert all_differ(alpha.cache_key, beta.cache_key, "")
    assert server.tenant(("x-api-key", "alpha")) == alpha
    assert server.tenant(("authorization", "bEARER  alpha")) == alpha
    for wrong in ((), [bearer("")], [("authorization", "alpha")], [("x-api-key", "")]):
        assert server.tenant(*wrong) == "BAD_TOKEN"
    assert server.tenant(bearer(hashlib.sha256(b"alpha").hexdigest())) == "BAD_TOKEN"

    file("beta\ngamma\n", "tokens")
    moved, gamma = server.tenant(bearer("beta")), server.tenant(bearer("gamma"))
    assert moved == beta
    assert gamma.name == f"{alpha.name}.2"
    assert all_differ(gamma.id, alpha.id)
    assert all_differ(gamma.cache_key, alpha.cache_key)


def test_an_entry_gives_its_tokens_one_name_and_its_limits(scripted, file):
    server = WatchedServer(scripted, tenants=file(TENANTS), token_file=file("plain", "tokens"))
    search, batch = server.tenant(bearer("s1")), server.tenant(bearer("b1"))
    assert (search.name, search.share, search.tokens_per_minute) == ("search", 3, 60_000)
    assert (batch.name, batch.share, batch.tokens_per_minute) == ("batch", 1, None)
    assert (search.adapters, batch.adapters) == (frozenset(), None)
    assert server.tenant(bearer("s2")) == search
    assert all_differ(search.id, batch.id, server.tenant(bearer("plain")).id)

    assert server.tenant(bearer("s1"), ("x-api-key", "s2")) == search
    assert server.tenant(bearer("placeholder"), ("x-api-key", "s2")) == search
    assert server.tenant(bearer("s1"), ("x-api-key", "b1")) == "BAD_TOKEN"
    assert server.tenant(bearer("plain"), bearer("s1")) == "BAD_TOKEN"


def test_a_header_names_the_tenant_only_if_it_has_one_clear_value(scripted, file):
    tenants = file("[tenants.search]\nshare = 2.5\n")
    server = WatchedServer(scripted, tenant_header="X-Tenant", tenants=tenants)
    search, odd = server.tenant(named("search")), server.tenant(named('%s {0} "\\n'))
    assert (search.name, search.share, odd.name, odd.share) == ("search", 2.5, '%s {0} "\\n', 1)
    assert all_differ(search.id, odd.id, server.tenant(named("Search")).id)
    assert server.tenant(named("a" * 256)).name == "a" * 256
    for values in ((), [""], [" "], ["a", "b"], ["a", "a"], ["a,b"], ["a" * 257]):
        assert server.tenant(*map(named, values)) == "UNKNOWN_CALLER"
    with closing(server.connection()) as connection:
        assert server.over_http(connection, named("caf\xe9")) == "UNKNOWN_CALLER"
    assert server.server.client.health()
    assert Call(server.server, "/health").status == 200


def test_a_header_only_divides_the_cache_of_a_token(scripted, file):
    server = WatchedServer(scripted, tenant_header="x-tenant", tenants=file(TENANTS))
    search, batch = server.tenant(bearer("s1")), server.tenant(bearer("b1"))
    divided = [server.tenant(bearer("s1"), named(name)) for name in ("ann", "batch", "search")]
    for each in divided:
        assert (each.id, each.name, each.tokens_per_minute) == (search.id, "search", 60_000)
    other = server.tenant(bearer("b1"), named("ann"))
    assert all_differ(*(each.cache_key for each in (search, batch, other, *divided)))
    assert server.tenant(bearer("s2"), named("ann")) == divided[0]
    assert server.tenant(bearer("s1"), named("ann"), named("bob")) == "UNKNOWN_CALLER"
    assert server.tenant(named("search")) == "BAD_TOKEN"
    file("[tenants.search]\n")
    assert server.tenant(bearer("s1"), named("search")) == "BAD_TOKEN"


def test_a_certificate_names_the_same_tenant_after_its_renewal(scripted, tls, file):
    server = WatchedServer(scripted, **tls.settings, tenants=file(f'tenants."{SPIFFE}".share = 4'))
    subject, address = "CN=ann,OU=Web,O=Shop", IPAddress(ip_address("127.0.0.1"))
    found = []
    for names, expected in [
        ([DNSName("search.test"), UniformResourceIdentifier(SPIFFE)], SPIFFE),
        ([DNSName("search.test"), DNSName("other.test")], "search.test"),
        ([address], subject),
        ([], subject),
    ]:
        certificates = (tls.issue(*names, subject=subject) for _ in range(2))
        tenant, renewed = (server.tenant(identity=each) for each in certificates)
        assert tenant == renewed
        assert (tenant.name, tenant.share) == (expected, 4 if expected == SPIFFE else 1)
        found.append(tenant)
    assert all_differ(*(each.id for each in found[:3]))
    sibling = server.tenant(identity=tls.issue(DNSName("search.test"), DNSName("third.test")))
    assert all_differ(sibling.cache_key, found[1].cache_key)
    assert server.tenant(identity=tls.issue(address, subject="")).name == "127.0.0.1"
    assert server.tenant(identity=tls.issue(subject="CN=a\\0Ab")).name == r"'CN=a\nb'"
    long = [UniformResourceIdentifier(f"{SPIFFE}/{'a' * 300}/{end}") for end in "12"]
    one, other = (server.tenant(identity=tls.issue(name)) for name in long)
    assert (len(one.name), one.name) == (256, other.name)
    assert all_differ(one.id, other.id)


def test_a_header_cannot_pass_for_a_certificate(scripted, tls):
    server = WatchedServer(scripted, **tls.settings, tenant_header="x-tenant")
    ann, bob = tls.issue(DNSName("ann.test")), tls.issue(DNSName("bob.test"))
    own = server.tenant(identity=ann)
    posing = server.tenant(named("ann.test"), identity=bob)
    local = server.over_grpc(server.server.channel, named("ann.test"))
    assert posing.name == "bob.test"
    assert all_differ(own.id, posing.id, local.id)
    assert all_differ(own.cache_key, posing.cache_key, local.cache_key)


def test_a_token_and_a_certificate_are_both_needed(scripted, tls, file):
    server = WatchedServer(scripted, **tls.settings, tenants=file(TENANTS))
    ann, bob = tls.issue(DNSName("ann.test")), tls.issue(DNSName("bob.test"))
    one, other = (server.tenant(bearer("s1"), identity=each) for each in (ann, bob))
    assert (one.id, one.name) == (other.id, "search")
    assert all_differ(one.cache_key, other.cache_key)
    assert server.tenant(identity=ann) == "BAD_TOKEN"


@pytest.mark.parametrize("rest", ["valid", "damaged", "commented", "mismatched", "deleted"])
def test_a_removed_authority_loses_its_open_connections(scripted, tls, rest):
    kept, removed = tls.theirs.authority, trustme.CA()
    gone = removed.cert_pem.bytes()
    tls.theirs.ca.write_bytes(kept.cert_pem.bytes() + gone)
    server = WatchedServer(scripted, **tls.settings)
    signers = (kept, kept.create_child_ca(), removed, removed.create_child_ca())
    with ExitStack() as stack:
        calls = []
        for identity in (tls.issue(DNSName("ann.test"), authority=each) for each in signers):
            channel = stack.enter_context(server.channel(identity))
            connection = stack.enter_context(closing(server.connection(identity)))
            calls += [partial(server.over_grpc, channel), partial(server.over_http, connection)]
        [ann] = {call() for call in calls}
        assert ann.name == "ann.test"

        debris = {"damaged": gone[:200], "commented": b"# " + gone.replace(b"\n", b"\n# ")}
        tls.theirs.ca.write_bytes(kept.cert_pem.bytes() + debris.get(rest, b""))
        if rest == "mismatched":
            tls.ours.key.write_bytes(tls.theirs.key.read_bytes())
        if rest == "deleted":
            tls.theirs.ca.unlink()
        expected = "UNKNOWN_CALLER" if rest == "deleted" else ann
        assert [call() for call in calls] == [expected] * 4 + ["UNKNOWN_CALLER"] * 4
    if rest in ("mismatched", "deleted"):  # The handshake still has the last valid files.
        assert server.tenant(identity=tls.issue(authority=removed)) == "UNKNOWN_CALLER"


def test_a_resumed_session_keeps_its_tenant_until_its_authority_goes(scripted, tls):
    kept, removed = tls.theirs.authority, trustme.CA()
    tls.theirs.ca.write_bytes(kept.cert_pem.bytes() + removed.cert_pem.bytes())
    server = WatchedServer(scripted, **tls.settings)

    def resuming_client(authority):
        identity = tls.issue(DNSName("ann.test"), authority=authority.create_child_ca())
        cache, context, session = ssl_session_cache_lru(1), identity.for_http(), None

        def over_grpc():
            # gRPC keeps a session only under a name, and an address is none.
            name = ("grpc.ssl_target_name_override", "model.test")
            with server.channel(identity, name, ("grpc.ssl_session_cache", cache)) as channel:
                return server.over_grpc(channel).name

        def over_http():
            nonlocal session
            with closing(server.connection(identity)) as connection:
                plain = socket.create_connection((connection.host, connection.port))
                connection.sock = context.wrap_socket(
                    plain, server_hostname=connection.host, session=session
                )
                name = server.over_http(connection).name
                session = connection.sock.session
                return name

        return over_grpc, over_http

    staying, leaving = resuming_client(kept), resuming_client(removed)
    assert {call() for call in (*staying, *leaving) * 2} == {"ann.test"}
    tls.theirs.ca.write_bytes(kept.cert_pem.bytes())
    assert {call() for call in staying * 3} == {"ann.test"}
    for call in leaving:
        with pytest.raises((grpc.RpcError, OSError)):
            call()
