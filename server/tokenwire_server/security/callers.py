"""Which tenant makes a call.

The strongest credential names the tenant: a token, else a certificate, else the header. A weaker
one only divides that tenant's cache, so it can neither reach another tenant nor escape a limit.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tokenwire_server.core.errors import CallError, Reason, StartupError
from tokenwire_server.core.tenants import ANONYMOUS, Tenant
from tokenwire_server.security.tenants_file import MAX_NAME_CHARACTERS, Entries, tenants_file
from tokenwire_server.security.tokens import TenantsByToken, digest, token_file
from tokenwire_server.settings import Settings

_NO_ENTRIES = Entries({}, {})
_SECRET_HEADERS = ("authorization", "proxy-authorization", "x-api-key", "cookie")
# gRPC can carry no other name as text.
_HEADER_NAME = re.compile(r"(?!grpc-)[a-z0-9][a-z0-9_.-]*(?<!-bin)")
# A proxy may join repeated headers with commas, so a name is printable ASCII without one.
_HEADER_VALUE = re.compile(rf"[ -+\--~]{{1,{MAX_NAME_CHARACTERS}}}")


class Callers:
    def __init__(self, settings: Settings) -> None:
        self._header = None if settings.tenant_header is None else _header(settings.tenant_header)
        file, tenants = settings.token_file, settings.tenants
        self._token_file = None if file is None else token_file(file)
        self._tenants_file = None if tenants is None else tenants_file(tenants, settings)
        self._needs_token = file is not None
        entries, lines = self._read_files()
        if entries.by_token.keys() & lines.keys():
            name = next(lines[key].name for key in lines if key in entries.by_token)
            raise StartupError(f"{name} of --token-file is in --tenants too; keep it in one file")
        if tenants is not None and not (
            self._needs_token or self._header or settings.tls_client_ca
        ):
            hint = "give its tenants `tokens`, or add --tenant-header or --tls-client-ca"
            raise StartupError(f"--tenants {tenants} holds no token; {hint}")

    def identify(self, headers: Iterable[tuple[str, str]], names: Sequence[str]) -> Tenant:
        """Return the tenant, or raise `CallError`. `names` are from the client's certificate."""
        entries, lines = self._read_files()
        tokens, values = [], []
        for name, value in headers:
            if name == self._header:
                values.append(value.strip(" \t"))
            elif name == "x-api-key":
                tokens.append(value)
            elif name == "authorization" and value[:7].lower() == "bearer ":
                tokens.append(value[7:].strip())
        if self._needs_token:
            tenant = _holder(tokens, entries.by_token, lines)
        elif names:
            tenant = _named("certificate", names[0], entries)
        elif self._header:
            return _named("header", self._only_value(values), entries)
        else:
            return ANONYMOUS
        if not (names or values):
            return tenant
        division = (tenant.cache_key, sorted(names), self._only_value(values) if values else None)
        return replace(tenant, cache_key=repr(division))

    def _read_files(self) -> tuple[Entries, TenantsByToken]:
        entries = self._tenants_file.current() if self._tenants_file else _NO_ENTRIES
        # Removing the last token must not open the server to callers that have none.
        self._needs_token |= bool(entries.by_token)
        return entries, self._token_file.current() if self._token_file else {}

    def _only_value(self, values: list[str]) -> str:
        if len(values) != 1 or not _HEADER_VALUE.fullmatch(values[0]):
            form = f"1 to {MAX_NAME_CHARACTERS} printable ASCII characters and no comma"
            message = f"send the header `{self._header}` once, with the tenant's name: {form}"
            raise CallError(Reason.UNKNOWN_CALLER, message)
        return values[0]


def _header(flag: str) -> str:
    if (name := flag.lower()) in _SECRET_HEADERS:
        raise StartupError(f"--tenant-header {flag} would put secrets in the log; use --token-file")
    if not _HEADER_NAME.fullmatch(name):
        raise StartupError(f"--tenant-header {flag}: expected a header's name, such as x-tenant")
    return name


def _holder(tokens: list[str], entries: TenantsByToken, lines: TenantsByToken) -> Tenant:
    """An SDK may send a placeholder beside the real token, so an unknown token is passed over."""
    found = (entries.get(key) or lines.get(key) for key in map(digest, tokens))
    tenants = {tenant.id: tenant for tenant in found if tenant}
    if len(tenants) > 1:
        raise CallError(Reason.BAD_TOKEN, "the call has tokens of different tenants; send one")
    if not tenants:
        hint = "send one of this server's tokens as `authorization: Bearer TOKEN` or as `x-api-key`"
        raise CallError(Reason.BAD_TOKEN, hint)
    return tenants.popitem()[1]


def _named(kind: str, name: str, entries: Entries) -> Tenant:
    """Give the caller the limits of the entry with its name, but never that entry's cache."""
    shown = name if name.isprintable() else ascii(name)
    key = f"{kind}:{name}"
    limits = entries.by_name.get(name, ANONYMOUS)
    return replace(limits, id=key, cache_key=key, name=shown[:MAX_NAME_CHARACTERS])
