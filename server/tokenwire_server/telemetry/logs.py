"""The server's log. It never holds a prompt, an answer or a token."""

import json
import logging
import traceback

from tokenwire_backends import JobFailed
from tokenwire_backends.errors import causes
from tokenwire_server.telemetry.record import Record

log = logging.getLogger("tokenwire_server.requests")


def log_request(record: Record, trace_id: str | None) -> None:
    """Log one line of `key=value`. The id and the tenant are quoted, so they forge no other."""
    valid, pace = record.sampling is not None, record.seconds_per_token
    values = {
        "status": record.status,
        "reason": record.reason or None,
        "finish": ",".join(record.finish_reasons) or None,
        "resumed": record.resumed or None,
        "prompt_tokens": record.prompt_tokens if valid else record.prompt_tokens or None,
        "cached_tokens": record.cached_tokens or None,
        "completion_tokens": record.completion_tokens if valid else None,
        "queue_ms": _milliseconds(record.queue),
        "first_token_ms": _milliseconds(record.first_token),
        "tokens_per_second": pace and round(1 / pace, 1),
        "trace_id": trace_id,
        "seed": record.seed,
    }
    known = {key: value for key, value in values.items() if value is not None}
    pairs = " ".join(f"{key}={value}" for key, value in known.items())
    fields = {"message": "request", "request_id": record.request_id, **known}
    if name := record.tenant.name:
        pairs, fields["tenant"] = f"{pairs} tenant={json.dumps(name)}", name
    log.info("request id=%s %s", json.dumps(record.request_id), pairs, extra={"fields": fields})


def log_failure(what: str, error: BaseException) -> None:
    """Log the place and kind of each error, but not its message, which may quote the request."""
    lines = [f"{what} failed"]
    for link in reversed(causes(error)):
        lines.append("Traceback (most recent call last):")
        lines += [frame.rstrip() for frame in traceback.format_tb(link.__traceback__)]
        lines.append(type(link).__name__ + (f": {link}" if isinstance(link, JobFailed) else ""))
    log.error("%s", "\n".join(lines))


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 1)
