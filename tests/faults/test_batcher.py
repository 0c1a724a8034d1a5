"""The queue of an embedding model, through a real server, with a model that a test can hold."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from tests.support.scrape import Scrape
from tests.support.scripted import scripted_info
from tests.support.servers import TIMEOUT, ServerThread, eventually, refused
from tests.support.tenants import clients_of, write_tenants
from tokenwire import TokenwireError
from tokenwire_backends import EngineDead
from tokenwire_backends.pooling import Frame, PoolingInfo, pooling_capabilities
from tokenwire_backends.runtime.pooling_engine import LoadedPooler, PoolingEngine
from tools.ports import free_port

BUDGET = 40


def words(count):
    return " a" * count


class CountingModel:
    """An input's vector holds its length. An input of a length in `faults` fails its batch."""

    def __init__(self):
        self.batches, self.faults, self.may_run = [], {}, threading.Event()
        self.may_run.set()

    def pool(self, inputs):
        self.batches.append(lengths := [len(each.token_ids) for each in inputs])
        assert self.may_run.wait(TIMEOUT)
        values = [self.faults.get(length, length) for length in lengths]
        if error := next((each for each in values if isinstance(each, Exception)), None):
            raise error
        return np.array(values, np.float32)[:, None]


class Served:
    def __init__(self, model, server, client, callers):
        self.model, self.server, self._client, self._callers = model, server, client, callers

    def embed(self, *lengths, tenant="a", **options):
        """Start a call, and return a future of the lengths that come back."""

        def call():
            response = self._client(tenant).embed(list(map(words, lengths)), **options)
            return [each.values[0] for each in response.embeddings]

        return self._callers.submit(call)

    def hold(self):
        """Put two calls in flight, so that later ones wait."""
        self.model.may_run.clear()
        calls = []
        for running in (1, 2):
            calls.append(self.embed(BUDGET))
            self.server.wait_for_load(running)
        return calls

    def queue(self, *lengths, **options):
        waiting = self.server.server.telemetry.totals.waiting + len(lengths)
        call = self.embed(*lengths, **options)
        self.server.wait_for_load(2, waiting)
        return call


@pytest.fixture
def serve(byte_level):
    with ExitStack() as stack:

        def start(dimensions=1, **settings):
            model, pooling = CountingModel(), PoolingInfo(dimensions=dimensions, frame=Frame())
            capabilities = pooling_capabilities(pooling)
            loaded = LoadedPooler(
                info=scripted_info(capabilities=capabilities, max_concurrent=8, context_length=100),
                pooling=pooling,
                tokenizer=byte_level,
                batch_tokens=BUDGET,
                pool=model.pool,
                threads=None,
            )
            server = stack.enter_context(ServerThread(PoolingEngine(lambda: loaded), **settings))
            client = stack.enter_context(clients_of(server))
            callers = stack.enter_context(ThreadPoolExecutor(32))
            stack.callback(model.may_run.set)
            return Served(model, server, client, callers)

        yield start


def test_callers_share_batches_within_the_budget_and_take_turns(serve):
    served = serve()
    served.hold()
    calls = [served.queue(*[10] * 6), served.queue(3), served.queue(90), served.queue(*[1] * 10)]
    served.model.may_run.set()
    assert [call.result() for call in calls] == [[10] * 6, [3], [90], [1] * 10]
    # The short call overtakes the bulk one, and an input above the budget goes alone.
    assert served.model.batches[2:4] == [[10, 3], [90]]
    assert all(sum(batch) <= BUDGET and len(batch) <= 8 for batch in served.model.batches[4:])


def test_admission_counts_tokens(serve):
    served = serve(max_queue=1)
    served.hold()
    calls = [served.queue(100), served.queue(100)]
    with refused("RESOURCE_EXHAUSTED", "QUEUE_FULL") as caught:
        served.embed(57).result()
    assert int(caught.value.metadata["retry_ms"]) > 0
    calls += [served.queue(7) for _ in range(8)]
    with refused("RESOURCE_EXHAUSTED", "QUEUE_FULL"):
        served.embed(1).result()
    served.model.may_run.set()
    assert [call.result() for call in calls] == [[100]] * 2 + [[7]] * 8


def test_tenants_share_batches_by_tokens_however_many_calls_they_make(serve, tmp_path):
    served = serve(tenants=write_tenants(tmp_path / "file", a={}, b={"share": 2}))
    served.hold()
    calls = [served.queue(*[10] * 10) for _ in range(6)] + [served.queue(*[5] * 80, tenant="b")]
    served.model.may_run.set()
    assert [call.result() for call in calls] == [[10] * 10] * 6 + [[5] * 80]
    order = [length for batch in served.model.batches[2:] for length in batch]
    assert order[:75].count(10) * 10 * 2 == order[:75].count(5) * 5


def test_a_full_queue_turns_away_the_tenant_that_holds_the_most(serve, tmp_path):
    served = serve(max_queue=1, tenants=write_tenants(tmp_path / "file", a={}, b={}))
    served.hold()
    flood = [served.queue(64) for _ in range(4)]
    other = served.embed(30, tenant="b")
    with refused("RESOURCE_EXHAUSTED", "QUEUE_FULL"):
        flood.pop().result()
    with refused("RESOURCE_EXHAUSTED", "QUEUE_FULL"):
        served.embed(64).result()
    served.model.may_run.set()
    assert [call.result() for call in [*flood, other]] == [[64]] * 3 + [[30]]


def test_the_inputs_count_against_a_tenants_limit(serve, tmp_path):
    served = serve(tenants=write_tenants(tmp_path / "file", a={"tokens_per_minute": 200}, b={}))
    served.hold()
    calls = [served.queue(90) for _ in range(2)]
    served.model.may_run.set()
    assert calls[0].result() == served.embed(90, tenant="b").result() == [90]
    for call in (calls[1], served.embed(99)):
        with refused("RESOURCE_EXHAUSTED", "RATE_LIMITED") as caught:
            call.result()
        assert int(caught.value.metadata["retry_ms"]) > 0


def test_a_call_larger_than_the_queue_runs_and_leaves_room(serve):
    served = serve(max_queue=1)
    served.hold()
    bulk, query = served.queue(*[100] * 20), served.queue(5)
    served.model.may_run.set()
    assert (bulk.result(), query.result()) == ([100] * 20, [5])


def test_with_no_queue_a_call_runs_only_if_it_can_start(serve):
    served = serve(max_queue=0)
    assert served.embed(*[30] * 9).result() == [30] * 9
    served.hold()
    with refused("RESOURCE_EXHAUSTED", "QUEUE_FULL"):
        served.embed(1).result()


def test_what_waits_past_its_deadline_is_never_computed(serve):
    served = serve()
    held = served.hold()
    with pytest.raises(TokenwireError, match="DEADLINE_EXCEEDED"):
        served.embed(7, 7, timeout=0.3).result()
    served.server.wait_for_load(2, 0)
    served.model.may_run.set()
    assert [call.result() for call in [*held, served.embed(9)]] == [[BUDGET], [BUDGET], [9]]
    assert served.model.batches[2:] == [[9]]


@pytest.mark.parametrize("fault", [RuntimeError("no"), np.nan], ids=["error", "nan"])
def test_an_input_that_fails_its_batch_fails_only_its_own_call(serve, fault):
    served = serve()
    served.model.faults[13] = fault
    served.hold()
    before, bad, after = served.queue(5), served.queue(13, 2), served.queue(6)
    served.model.may_run.set()
    with refused("INTERNAL", "JOB_FAILED"):
        bad.result()
    assert (before.result(), after.result()) == ([5], [6])
    served.server.wait_for_load(0)


def test_a_model_that_gives_too_few_outputs_fails_its_call_and_holds_up_nobody(serve, monkeypatch):
    monkeypatch.setattr(CountingModel, "pool", lambda *_: np.zeros((0, 1), np.float32))
    served = serve()
    with refused("INTERNAL", "JOB_FAILED"):
        served.embed(5, timeout=TIMEOUT).result()
    served.server.wait_for_load(0)


def test_a_drain_finishes_what_has_begun_and_refuses_the_rest(serve):
    served = serve()
    served.model.may_run.clear()
    begun = served.embed(*[BUDGET] * 4)
    served.server.wait_for_load(2, 2)
    waiting = served.queue(1)
    served.server.signal()
    with refused("UNAVAILABLE", "SHUTTING_DOWN"):
        waiting.result()
    assert not served.server.client.health("tokenwire.v1.EmbeddingService")
    served.model.may_run.set()
    assert begun.result() == [BUDGET] * 4
    assert served.server.exit_status.result(TIMEOUT) == 0


def test_a_dead_engine_ends_the_server(serve):
    served = serve()
    served.model.faults[3] = EngineDead("lost")
    with refused("UNAVAILABLE", "ENGINE_DEAD"):
        served.embed(3).result()
    assert served.server.exit_status.result(TIMEOUT) == 1


def test_the_watchdog_notices_a_frozen_batch(serve):
    served = serve(watchdog_seconds=1)
    with refused("UNAVAILABLE", "ENGINE_DEAD"):
        served.hold()[0].result()


def test_vectors_that_no_client_could_receive_are_refused_at_once(serve):
    served = serve(dimensions=4096)
    with refused("OUT_OF_RANGE", "RESPONSE_TOO_LARGE") as caught:
        served.embed(*[1] * 256).result()
    assert "at most 255 inputs" in caught.value.message
    assert not served.model.batches


def test_metrics_and_the_log_count_tokens_and_hold_no_text(serve, caplog):
    caplog.set_level("INFO")
    address = f"127.0.0.1:{free_port()}"
    served = serve(metrics_listen=address)
    calls = [*served.hold(), served.queue(BUDGET, request_id="mine")]
    busy = Scrape(f"http://{address}/metrics")
    assert [busy(f"tokenwire_requests_{state}") for state in ("running", "waiting")] == [2, 1]
    assert busy("tokenwire_slot_demand_ratio") == 1.5
    served.model.may_run.set()
    assert all(call.result() for call in calls)
    done = Scrape(f"http://{address}/metrics")
    assert done("tokenwire_tokens_total", gen_ai_token_type="input") == 3 * BUDGET
    assert done("tokenwire_requests_total", method="Embed", status="OK") == 3
    durations = "gen_ai_server_request_duration_seconds_count"
    assert done(durations, gen_ai_operation_name="embeddings") == 3
    eventually(lambda: f'id="mine" status=OK prompt_tokens={BUDGET} queue_ms=' in caplog.text)
    assert words(3) not in caplog.text
