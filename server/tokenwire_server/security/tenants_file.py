"""`--tenants`: a TOML file of tenants, with their tokens and limits.

A token may have been typed in any place of the file, so an error gives a line and quotes nothing.
"""

import logging
import re
import tomllib
import unicodedata
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tokenwire.text_files import decode, is_bearer_token
from tokenwire_server.core.tenants import Tenant
from tokenwire_server.security.rotation import Rotating
from tokenwire_server.security.tokens import TenantsByToken, digest
from tokenwire_server.security.toml_statements import valid_statements
from tokenwire_server.settings import Settings

log = logging.getLogger(__name__)

MAX_NAME_CHARACTERS = 256
MIN_SHARE, MAX_SHARE = 1e-6, 1e6
MAX_TOKENS_PER_MINUTE = 10**12

_FORM = "a table such as [tenants.search]"
_QUOTED_KEY = re.compile(r"\(['\"].*\)|(?<=key )['\"].*")


class Entries(NamedTuple):
    by_name: Mapping[str, Tenant]
    by_token: TenantsByToken


class _Mistake(ValueError):
    def __init__(self, message: str, *keys: str, item: object = None) -> None:
        """`keys` lead to the value at fault, and `item` is the part of a list that is."""
        super().__init__(message)
        self.keys, self.item = keys, item


def tenants_file(file: str, settings: Settings) -> Rotating[Entries]:
    path = Path(file).expanduser()
    return Rotating({"--tenants": path}, partial(_parse, path, settings), _still_listed)


def _parse(path: Path, settings: Settings, content: bytes) -> Entries:
    try:
        text = decode(content)
        entries = _entries(tomllib.loads(text), settings.adapters)
        with_tokens = {tenant.name for tenant in entries.by_token.values()}
        idle = [name for name in entries.by_name if name not in with_tokens]
        # This is no mistake, since revoking a tenant's last token leaves such an entry.
        if idle and (with_tokens or settings.token_file):
            message = "this tenant has no token, and each call needs one, so it applies to no call"
            line = _line_of(text, ("tenants", idle[0]))
            log.warning("--tenants %s: line %d: %s", path, line, message)
        return entries
    except _Mistake as mistake:
        cause = f"line {_line_of(text, mistake.keys, mistake.item)}: {mistake}"
    except tomllib.TOMLDecodeError as error:
        cause = _syntax_error(text, str(error))
    except RecursionError:
        cause = "it is nested too deeply"
    except ValueError as error:
        cause = str(error)
    raise ValueError(f"--tenants {path}: {cause}")


def _syntax_error(text: str, message: str) -> str:
    cause, _, place = message.rpartition(" (at ")
    lines = text.split("\n")
    line, column = map(int, re.findall(r"\d+", place) or (text.rstrip().count("\n") + 1, 1))
    # An editor's curly quote or no-break space is hard to see, and is part of no token.
    if not (character := lines[line - 1][column - 1 : column]).isascii():
        cause = f"it has a {unicodedata.name(character, 'character that is not ASCII').lower()}"
    return f"line {line} is not valid TOML: {_QUOTED_KEY.sub('this name', cause)}"


def _line_of(text: str, keys: tuple[str, ...], item: object = None) -> int:
    found = (each for each in valid_statements(text) if each.value_at(*keys) is not None)
    if not (statement := next(found, None)):  # The value is in a form that no valid key has.
        return text.count("\n", 0, max(text.find(keys[-1]), 0)) + 1
    offset = max(0, *(statement.text.rfind(f"{quote}{item}{quote}") for quote in "\"'"))
    return statement.line + statement.text.count("\n", 0, offset)


def _entries(document: dict[str, Any], adapters: Collection[str]) -> Entries:
    for key, value in document.items():
        if key != "tenants" or not isinstance(value, dict):
            raise _Mistake(f"expected {_FORM}", key)
    tables = document.get("tenants", {})
    by_name = {name: _tenant(name, table, adapters) for name, table in tables.items()}
    by_token = {}
    for name, table in tables.items():
        for token in table.get("tokens", ()):
            mistake = partial(_Mistake, item=token)
            if not is_bearer_token(token):
                message = "a token is printable ASCII with no spaces"
                raise mistake(message, "tenants", name, "tokens")
            if digest(token) in by_token:
                raise mistake("this token is listed twice", "tenants", name, "tokens")
            if token in by_name:
                message = "a token may not be a tenant's name, which the log and the metrics show"
                raise mistake(message, "tenants", name, "tokens")
            by_token[digest(token)] = by_name[name]
    return Entries(by_name, by_token)


def _tenant(name: str, table: object, adapters: Collection[str]) -> Tenant:
    if not isinstance(table, dict):
        raise _Mistake(f"expected {_FORM}", "tenants", name)
    if not (0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable() and name == name.strip()):
        form = f"1 to {MAX_NAME_CHARACTERS} printable characters, with no space at either end"
        raise _Mistake(f"a tenant's name is {form}", "tenants", name)
    for key, value in table.items():
        if key not in _KEYS:
            hint = '; a name with a dot needs quotes: [tenants."a.b"]' * isinstance(value, dict)
            raise _Mistake(f"expected one of {', '.join(_KEYS)}{hint}", "tenants", name, key)
        is_valid, form = _KEYS[key]
        if not is_valid(value):
            raise _Mistake(f"{key} must be {form}", "tenants", name, key)
    for adapter in table.get("adapters", ()):
        if adapter not in adapters:
            message = f"no --adapter has this name; the server has {', '.join(adapters) or 'none'}"
            raise _Mistake(message, "tenants", name, "adapters", item=adapter)
    return Tenant(
        id=f"entry:{name}",
        cache_key=f"entry:{name}",
        name=name,
        share=table.get("share", 1),
        tokens_per_minute=table.get("tokens_per_minute"),
        adapters=frozenset(table["adapters"]) if "adapters" in table else None,
    )


def _is_strings(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


_KEYS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "tokens": (_is_strings, 'a list of strings, such as ["..."]'),
    "share": (
        lambda value: type(value) in (int, float) and MIN_SHARE <= value <= MAX_SHARE,
        f"a number from {MIN_SHARE:f} to {MAX_SHARE:.0f}",
    ),
    "tokens_per_minute": (
        lambda value: type(value) is int and 1 <= value <= MAX_TOKENS_PER_MINUTE,
        f"an integer from 1 to {MAX_TOKENS_PER_MINUTE}; leave it out for no limit",
    ),
    "adapters": (_is_strings, 'a list of strings, such as ["legal"]'),
}


def _still_listed(valid: Entries, content: bytes) -> Entries:
    """Keep all limits, and each token that a valid statement still gives to the same tenant."""
    by_token = {}
    for statement in valid_statements(decode(content, errors="replace")):
        tables = statement.value_at("tenants")
        for name in tables if isinstance(tables, dict) else ():
            tokens = statement.value_at("tenants", name, "tokens")
            for key in map(digest, tokens if _is_strings(tokens) else ()):
                if (tenant := valid.by_token.get(key)) and tenant.name == name:
                    by_token[key] = tenant
    return Entries(valid.by_name, by_token)
