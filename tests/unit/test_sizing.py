"""Threads and memory: what the machine allows, and what we take of it."""

import os
import subprocess
import sys

import pytest

from tokenwire_backends import LoadError, LoadOptions
from tokenwire_backends.loading import host
from tokenwire_backends.runtime.sizing import GpuPolicy, WindowSizes, choose_sizes

GIB = 2**30
# These are the sizes of Llama 3.1 8B in 16 bits.
LARGE = {"window": 131_072, "bytes_per_token": 131_072}


def machine(root, cgroup, files):
    for name, content in {"proc/self/cgroup": cgroup, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content + "\n")
    return root


@pytest.fixture
def large_host(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)


@pytest.mark.parametrize(
    ("cgroup", "files", "threads"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/app", {"pod/cpu.max": "350000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        (
            "4:cpu,cpuacct:/x",
            {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"},
            2,
        ),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
@pytest.mark.usefixtures("large_host")
def test_threads_follow_the_quota(tmp_path, cgroup, files, threads):
    root = machine(tmp_path, cgroup, {f"sys/fs/cgroup/{name}": v for name, v in files.items()})
    assert host.usable_threads(root) == threads


@pytest.mark.usefixtures("large_host")
def test_a_large_host_gets_one_thread_for_each_core(tmp_path):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    files = {siblings.format(cpu): f"{cpu % 32},{cpu % 32 + 32}" for cpu in range(64)}
    assert host.usable_threads(machine(tmp_path, "0::/", files)) == 32


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity mask")
def test_threads_follow_the_affinity_mask():
    program = (
        "import os; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))});"
        "from tokenwire_backends.loading import host; print(host.usable_threads())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1\n"


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        ("0::/", {"memory.max": "5000", "memory.stat": "anon 900\nfile 3900\nshmem 100"}),
        ("0::/", {"memory.max": "max", "memory.high": "5000", "memory.stat": "anon 1000"}),
        ("0::/pod/app", {"pod/memory.max": "5000", "pod/memory.stat": "anon 1000"}),
        (
            "4:memory:/docker/x",
            {
                "memory/memory.limit_in_bytes": "5000",
                "memory/memory.stat": "shmem 50\ntotal_cache 3900\ntotal_rss 900\ntotal_shmem 100",
            },
        ),
    ],
)
def test_free_memory_follows_the_limit_and_ignores_the_page_cache(tmp_path, cgroup, files):
    root = machine(tmp_path, cgroup, {f"sys/fs/cgroup/{name}": v for name, v in files.items()})
    assert host.free_memory(root) == 4000


@pytest.mark.parametrize("gpu", [None, GpuPolicy(most_slots=256)])
@pytest.mark.parametrize("free_bytes", [GIB, 8 * GIB, 60 * GIB])
def test_the_defaults_fit_in_memory(free_bytes, gpu):
    sizes = choose_sizes(LoadOptions(model="m"), **LARGE, free_bytes=free_bytes, gpu=gpu)
    assert sizes.cache_tokens * sizes.bytes_per_token <= 0.8 * free_bytes
    assert 4096 <= sizes.context_length <= sizes.cache_tokens < sizes.slots * LARGE["window"]


@pytest.mark.parametrize(
    ("options", "free_bytes", "gpu", "slots"),
    [
        ({}, 60 * GIB, True, 256),
        ({}, 5 * GIB, True, 64),  # 4 GiB hold 32,768 tokens, which is 512 for each.
        ({}, GIB, True, 16),
        ({"cache_tokens": 51_200}, 60 * GIB, True, 100),
        ({"context_length": 256}, 5 * GIB, True, 128),
        ({"max_concurrent": 3}, 60 * GIB, True, 3),
        ({}, 60 * GIB, False, 16),
    ],
)
def test_the_slots_of_a_gpu_follow_its_cache(options, free_bytes, gpu, slots):
    policy = GpuPolicy(most_slots=256) if gpu else None
    options = LoadOptions(model="m", **options)
    assert choose_sizes(options, **LARGE, free_bytes=free_bytes, gpu=policy).slots == slots


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"context_length": 200_000}, "above the model's window"),
        ({"context_length": 100_000}, "12500 MiB, but 1024 MiB is free"),
        ({"context_length": 1000, "cache_tokens": 500}, "cannot hold one request"),
    ],
)
def test_sizes_that_cannot_work(options, complaint):
    with pytest.raises(LoadError, match=complaint):
        choose_sizes(LoadOptions(model="m", **options), **LARGE, free_bytes=GIB, gpu=None)


def with_windows(free_bytes, full_layers=8, window=1024, gpu=None, **options):
    """Size a model of 48 layers and of Gemma 3 12B's shape, and the same without its windows."""
    options, common = LoadOptions(model="m", **options), {"window": 131_072, "gpu": gpu}
    common["free_bytes"], full = free_bytes, full_layers * 8192
    sliding = WindowSizes(window=window, bytes_per_token=48 * 8192 - full)
    sizes = choose_sizes(options, bytes_per_token=full, sliding=sliding, **common)
    return sizes, choose_sizes(options, bytes_per_token=48 * 8192, **common)


@pytest.mark.parametrize("full_layers", [0, 8])
@pytest.mark.parametrize("free_bytes", [3 * GIB, 8 * GIB])
def test_sliding_windows_turn_into_context(free_bytes, full_layers):
    sizes, without = with_windows(free_bytes, full_layers)
    assert sizes.context_length > 2 * without.context_length
    assert sizes.cache_bytes <= free_bytes / 2
    assert sizes.sliding.cache_tokens > 1024 + sizes.batch_tokens


def test_sliding_windows_turn_into_capacity():
    sizes, without = with_windows(50 * GIB, gpu=GpuPolicy(most_slots=256))
    assert sizes.slots == without.slots
    assert sizes.cache_tokens > 2 * without.cache_tokens
    assert sizes.sliding.cache_tokens > 0.74 * without.cache_tokens
    assert sizes.cache_bytes <= 0.8 * 50 * GIB


@pytest.mark.parametrize(("options", "tokens"), [({}, 32_768), ({"cache_tokens": 70_000}, 70_000)])
def test_where_memory_allows_short_sequences_can_fill_the_whole_cache(options, tokens):
    sizes, _ = with_windows(30 * GIB, **options)
    assert sizes.cache_tokens == sizes.sliding.cache_tokens == tokens


def test_a_window_as_long_as_the_context_changes_nothing():
    sizes, without = with_windows(8 * GIB, window=4096, context_length=4096)
    assert sizes == without
