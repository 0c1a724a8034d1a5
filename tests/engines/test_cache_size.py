"""The default KV cache of a CPU follows free memory, and takes pages only as it fills."""

import random

import psutil
import pytest

from tests.support.batch_loops import COSTS, VOCAB, finish, mixing, sequence
from tests.support.scripted import PagedScriptedRunner
from tests.support.servers import ServerThread, eventually
from tokenwire_backends import LoadOptions
from tokenwire_backends.loading import host
from tokenwire_backends.registry import create_backend
from tokenwire_backends.runtime.host_sampling import HostSamplingRunner
from tokenwire_backends.runtime.kv_cache import manager
from tokenwire_backends.runtime.loop import BatchLoop
from tokenwire_backends.runtime.sizing import Sizes, growing

MIB, GIB = 2**20, 2**30
# A float32 GGUF has no flash attention unless its cache has another type.
ENGINES = [("transformers", {}), ("llama-cpp", {}), ("llama-cpp", {"type_k": "f16"})]


@pytest.fixture
def free(monkeypatch):
    """Give a function that says how many bytes are free, and how many of those are mapped files."""

    def pretend(free_bytes, mapped=0):
        monkeypatch.setattr(host, "free_memory", lambda: free_bytes)
        monkeypatch.setattr(host, "mapped_file_bytes", lambda: mapped)

    monkeypatch.setattr(manager, "_MEMORY_CHECK_SECONDS", 0)
    return pretend


@pytest.fixture
def serving(engines, tiny_model):
    def serve(name, **options):
        engines.require(name)
        model = tiny_model("llama", name, max_position_embeddings=4096)
        options = LoadOptions(model=str(model), device="cpu", threads=1, **options)
        return ServerThread(create_backend(name, options))

    return serve


def take_turns(client):
    """Return the cached tokens of three callers' second turns."""
    prompts = [random.Random(caller).choices(range(10, 200), k=3200) for caller in range(3)]
    answers = [client.complete(tokens=ids, max_tokens=2, temperature=0) for ids in prompts * 2]
    assert [each.token_ids for each in answers[3:]] == [each.token_ids for each in answers[:3]]
    return [each.usage.cached_tokens for each in answers[3:]]


@pytest.mark.parametrize(("name", "engine_args"), ENGINES)
def test_callers_who_take_turns_find_their_prompts(serving, free, name, engine_args):
    free(15 * GIB)
    with serving(name, engine_args=engine_args) as server:
        assert take_turns(server.client) == [3199] * 3


def test_a_small_container_evicts_and_counts_it(serving, free):
    free(GIB)
    with serving("transformers") as server:
        assert take_turns(server.client) == [0] * 3
        registry = server.server.telemetry.metrics.registry
        eventually(lambda: registry.get_sample_value("tokenwire_evicted_prefixes_total") == 4)


@pytest.mark.parametrize("name", ["transformers", "llama-cpp"])
def test_an_empty_cache_is_not_resident(serving, name):
    before = psutil.Process().memory_info()
    with serving(name, cache_tokens=2**20, engine_args=dict(ENGINES).get(name)) as server:
        server.client.complete(tokens=[10, 11, 12], max_tokens=2)
        after = psutil.Process().memory_info()
    assert after.vms - before.vms > GIB
    assert after.rss - before.rss < (after.vms - before.vms) / 4


@pytest.mark.parametrize(
    ("free_bytes", "mapped", "options", "tokens"),
    [
        (15 * GIB, 0, {}, 61_440),  # This is half of it.
        (15 * GIB, 5 * GIB, {}, 40_960),
        (3 * GIB - 256 * MIB, 0, {}, 10_240),  # This leaves 1.5 GiB for requests.
        (2 * GIB, 0, {}, 8192),
        (500 * GIB, 0, {}, 16 * 8192),
        (500 * GIB, 0, {"no_prefix_cache": True}, 2 * 8192),
        (500 * GIB, 0, {"cache_tokens": 8192}, 8192),
    ],
)
def test_the_default_follows_free_memory(free, free_bytes, mapped, options, tokens):
    free(free_bytes, mapped)
    least = Sizes(
        context_length=8192, slots=2, cache_tokens=8192, batch_tokens=512, bytes_per_token=2**17
    )
    assert growing(least, LoadOptions(model="m", **options), free_bytes).cache_tokens == tokens


def test_servers_that_share_a_machine_stop_growing_before_it_is_full(free):
    machine, token_bytes = 16 * GIB, 8 * MIB
    free(machine)
    least = Sizes(
        context_length=100, slots=4, cache_tokens=100, batch_tokens=256, bytes_per_token=token_bytes
    )
    sizes = growing(least, options := LoadOptions(model="m"), machine)
    runners = [PagedScriptedRunner(sizes, VOCAB, mixing) for _ in range(3)]
    loops = [BatchLoop(HostSamplingRunner(runner), options, COSTS) for runner in runners]
    prompts = random.Random(0)
    for _ in range(30):
        for loop in loops:
            held = sum(each.cache.pools[0].used for each in loops) * runners[0].block_size
            free(left := machine - held * token_bytes)
            assert left > machine / 5
            finish(loop, sequence(prompts.choices(range(VOCAB), k=64)))
    assert all(loop.stats().evicted_prefixes for loop in loops)
    assert left < machine / 3
