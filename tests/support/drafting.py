"""Servers that draft whatever their models really cost, since no test may depend on a clock."""

from contextlib import contextmanager
from unittest import mock

from tests.support.servers import ServerThread, eventually
from tokenwire_backends import LoadOptions
from tokenwire_backends.registry import create_backend
from tokenwire_backends.runtime.costs import StepCosts

_TARGET, _SMALL = (StepCosts({1: unit, 16: 1.3 * unit}) for unit in (1, 0.01))


@contextmanager
def drafting_server(model, backend="transformers", **options):
    """Serve a model. A draft model is timed before it, and a prediction layer after it."""
    options = {"device": "cpu", "context_length": 256, "max_concurrent": 4} | options
    options = LoadOptions(model=str(model), **options)
    costs = [_SMALL, _TARGET, _SMALL][not options.draft_model :]
    with mock.patch.object(StepCosts, "measure", side_effect=costs):
        server = ServerThread(create_backend(backend, options))
    with server:
        yield server


def drafts_of(server, drafter):
    """Return how many of a drafter's tokens an idle server has accepted, and how many rejected."""
    totals = server.server.telemetry.totals
    for _ in range(2):  # The first new figures may have left the engine before its last step.
        seen = totals.engine
        eventually(lambda seen=seen: totals.engine is not seen)
    return totals.engine.drafts[drafter]
