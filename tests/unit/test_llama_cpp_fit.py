"""Sizes on llama.cpp, for layouts of memory that need a GPU or a large model."""

from collections import Counter

import pytest

from tokenwire_backends import LoadOptions
from tokenwire_backends.llama_cpp.devices import Gpu, MemoryUse
from tokenwire_backends.llama_cpp.fit import Fit

KIB, MIB, GIB = 2**10, 2**20, 2**30


def choose(token_bytes, *, state_bytes=0, host=64 * GIB, **options):
    """Fit a model whose every token takes `token_bytes` on each device, and each slot a state."""

    def measure(tokens, sequences, _):
        cache = {gpu: size * tokens + state_bytes * sequences for gpu, size in token_bytes.items()}
        return MemoryUse(weights=Counter(dict.fromkeys(token_bytes, 1)), cache=Counter(cache))

    options = LoadOptions(model="m", **options)
    return Fit(measure, host).choose(options, window=131_072, attends=True, most_spare=lambda _: 32)


def test_the_fullest_device_limits_the_cache():
    small, large = Gpu("cuda0", 5 * GIB), Gpu("cuda1", 70 * GIB)
    sizes, _ = choose({small: 64 * KIB, large: 64 * KIB})
    assert (sizes.cache_tokens, sizes.slots) == (4 * GIB // (64 * KIB), 64)


def test_layers_on_the_cpu_take_none_of_a_gpus_memory():
    sizes, _ = choose({Gpu("cuda0", 5 * GIB): 16 * KIB, None: 112 * KIB})
    assert sizes.cache_tokens == 4 * GIB // (16 * KIB)
    sizes, _ = choose({Gpu("cuda0", 5 * GIB): 16 * KIB, None: 128 * KIB}, host=8 * GIB)
    assert sizes.cache_tokens == 4 * GIB // (128 * KIB)


@pytest.mark.parametrize("host", [2 * GIB, 40 * GIB])
def test_unified_memory_is_sized_as_a_cpus(host):
    metal = Gpu("mtl0", 48 * GIB, unified=True)
    assert choose({metal: 128 * KIB}, host=host) == choose({None: 128 * KIB}, host=host)


@pytest.mark.parametrize("host", [GIB, 4 * GIB, 16 * GIB, 64 * GIB])
def test_states_and_cache_together_stay_within_half_of_free_memory(host):
    sizes, spare = choose({None: 32 * KIB}, state_bytes=150 * MIB, host=host)
    assert sizes.cache_tokens * 32 * KIB + (sizes.slots + spare) * 150 * MIB <= host / 2
    assert sizes.context_length >= 2048
    assert (sizes.slots, spare) == (16, 32) or host < 64 * GIB


def test_sizes_that_the_operator_gave_are_tried(caplog):
    sizes, _ = choose({None: 128 * KIB}, host=GIB, context_length=100_000)
    assert (sizes.context_length, sizes.slots) == (100_000, 16)
    assert "MiB on cpu, but 1024 MiB is free" in caplog.text
