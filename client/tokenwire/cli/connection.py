"""How a command reaches its server, and what it says when it cannot."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import Any

import click
import grpc

from tokenwire import Client, TokenwireError
from tokenwire._channel import DEFAULT_TARGET
from tokenwire.cli.output import CommandError
from tokenwire.text_files import bearer_tokens

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_OPTIONS: dict[str, dict[str, Any]] = {
    "target": {
        "default": DEFAULT_TARGET,
        "show_default": True,
        "metavar": "ADDRESS",
        "help": "The server: HOST:PORT or unix:PATH.",
    },
    "tls": {"is_flag": True, "help": "Use TLS. The next four imply it."},
    "ca_cert": {"type": _FILE, "help": "Trust this authority instead of the system's."},
    "client_cert": {"type": _FILE, "help": "The certificate for mutual TLS."},
    "client_key": {"type": _FILE, "help": "The key of --client-cert."},
    "server_name": {"metavar": "NAME", "help": "The name in the server's certificate."},
    "token": {"metavar": "TEXT", "help": "A bearer token; safer as TOKENWIRE_TOKEN."},
    "token_file": {"type": Path, "metavar": "FILE", "help": "A file whose first token is used."},
}


@dataclass(frozen=True)
class Connection:
    target: str
    tls: bool
    ca_cert: Path | None
    client_cert: Path | None
    client_key: Path | None
    server_name: str | None
    token: str | None
    token_file: Path | None

    @contextmanager
    def open(self) -> Iterator[Client]:
        with self.one_line_errors(), Client(self.target, **self.arguments()) as client:
            yield client

    def arguments(self) -> dict[str, Any]:
        """Return the keyword arguments for `Client` or `AsyncClient`."""
        options = [("grpc.ssl_target_name_override", self.server_name)] if self.server_name else []
        return {"credentials": self._credentials(), "token": self._token(), "options": options}

    @contextmanager
    def one_line_errors(self) -> Iterator[None]:
        try:
            yield
        except TokenwireError as error:
            raise CommandError(self.explain(error)) from error
        except ValueError as error:
            raise CommandError(str(error)) from error

    def explain(self, error: TokenwireError) -> str:
        if error.code is grpc.StatusCode.UNAVAILABLE and not error.reason:
            cause = error.message.rpartition(": ")[2]
            hint = "start one, or check --target and the TLS options"
            return f"cannot reach a server at {self.target} ({cause}); {hint}"
        return str(error)

    def _credentials(self) -> grpc.ChannelCredentials | None:
        files = (self.ca_cert, self.client_key, self.client_cert)
        if bool(self.client_cert) != bool(self.client_key):
            raise ValueError("mutual TLS needs both --client-cert and --client-key")
        if not (self.tls or self.server_name or any(files)):
            return None
        return grpc.ssl_channel_credentials(
            *(file.read_bytes() if file else None for file in files)
        )

    def _token(self) -> str | None:
        if self.token or not self.token_file:
            return self.token or None
        try:
            return next(iter(bearer_tokens(self.token_file.read_bytes())))
        except OSError as error:
            raise ValueError(f"--token-file {self.token_file}: {error.strerror}") from error
        except (StopIteration, ValueError) as error:
            cause = "it holds no token" if isinstance(error, StopIteration) else error
            raise ValueError(f"--token-file {self.token_file}: {cause}") from error


def connection_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give the command a `Connection` as its first argument.

    Each option can also be set by an environment variable.
    """

    @wraps(command)
    def with_connection(**values: Any) -> None:
        command(Connection(*(values.pop(field.name) for field in fields(Connection))), **values)

    for name, details in reversed(_OPTIONS.items()):
        flag, variable = f"--{name.replace('_', '-')}", f"TOKENWIRE_{name.upper()}"
        click.option(flag, envvar=variable, **details)(with_connection)
    return with_connection
