"""Code that was written against a release's exports can still use them in the same way."""

import pytest

from tests.release.releases import TODAY

# The changelog gives the upgrade step for each of these.
REMOVED = ("ModelFacts", "Score")


def traits(exports, *, needs):
    return {
        f"{name} {trait}"
        for name, described in exports.items()
        for trait in described
        if trait.startswith("needs ") == needs
    }


@pytest.mark.parametrize("package", ["tokenwire", "tokenwire_backends"])
def test_every_released_name_is_exported_and_compatible(release, package):
    old, new = (source.ask("exports.py", package) for source in (release, TODAY))
    old = {name: old[name] for name in old if name.partition(".")[0] not in REMOVED}
    assert traits(old, needs=False)
    assert sorted(old.keys() - new.keys()) == []
    new = {name: new[name] for name in old}
    assert sorted(traits(old, needs=False) - traits(new, needs=False)) == []
    assert sorted(traits(new, needs=True) - traits(old, needs=True)) == []
