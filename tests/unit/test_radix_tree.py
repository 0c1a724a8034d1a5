"""The radix tree against a plain list of its keys."""

from hypothesis import given
from hypothesis import strategies as st

from tokenwire_backends.runtime.kv_cache.radix_tree import RadixTree

ENTRIES = st.tuples(st.sampled_from("aab"), st.lists(st.integers(0, 1), min_size=1, max_size=7))


def shared_length(a, b):
    return max(n for n in range(min(len(a), len(b)) + 1) if list(a[:n]) == b[:n])


@given(toggled=st.lists(ENTRIES, max_size=40), query=ENTRIES, limit=st.integers(0, 7))
def test_a_search_finds_what_has_keys_in_common_and_the_best_first(toggled, query, limit):
    tree, nodes = RadixTree(), {}
    for partition, keys in toggled:
        if node := nodes.pop(name := (partition, tuple(keys)), None):
            tree.remove(node)
        else:
            nodes[name] = tree.insert(partition, keys, name)
    partition, keys = query
    found = list(tree.search(partition, keys, min(limit, len(keys))))
    common = {name: shared_length(name[1], keys[:limit]) for name in nodes}
    assert sorted(found) == sorted((n, c) for n, c in common.items() if c and n[0] == partition)
    assert found == sorted(found, key=lambda each: -each[1])
    for node in nodes.values():
        tree.remove(node)
    assert not tree._root.children


def test_a_search_passes_over_most_of_a_crowd_but_misses_nothing_on_its_path():
    tree = RadixTree()
    tree.insert("", [1, 2], "start")
    for own in range(10, 1000):
        tree.insert("", [1, 2, 3, own], own)
    found = list(tree.search("", [1, 2, 3, 4], 4))
    assert len(found) < 100
    assert found[-1] == ("start", 2)
