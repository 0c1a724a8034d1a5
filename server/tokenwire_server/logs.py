"""The server's log. It never holds a prompt, an answer or a token."""

import json
import logging

log = logging.getLogger("tokenwire_server.requests")


def configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    for package in ("tokenwire_server", "tokenwire_backends"):
        logging.getLogger(package).setLevel(logging.INFO)


def log_request(request_id: str, **facts: str | float | None) -> None:
    """One line of `key=value`. The id is quoted as JSON, so that it cannot forge another line."""
    pairs = " ".join(f"{key}={value}" for key, value in facts.items() if value is not None)
    log.info("request id=%s %s", json.dumps(request_id), pairs)
