"""The pace in a request's log line, from moments that no clock decides."""

import logging

import pytest

from tokenwire_server.telemetry.logs import log_request
from tokenwire_server.telemetry.record import Record


@pytest.mark.parametrize(("last_token", "pace"), [(1.5, 20), (1, None)])
def test_the_pace_counts_the_tokens_after_the_first(caplog, last_token, pace):
    record = Record("Generate", None, (), "grpc", first_token=1, last_token=last_token)
    record.completion_tokens = 11
    with caplog.at_level(logging.INFO, "tokenwire_server.requests"):
        log_request(record, None)
    assert caplog.records[-1].fields.get("tokens_per_second") == pace
