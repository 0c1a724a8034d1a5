"""Code that was written against a release's exports can still use them in the same way."""

import pytest

from tests.release.releases import TODAY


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
    assert traits(old, needs=False)
    assert sorted(old.keys() - new.keys()) == []
    new = {name: new[name] for name in old}
    assert sorted(traits(old, needs=False) - traits(new, needs=False)) == []
    assert sorted(traits(new, needs=True) - traits(old, needs=True)) == []
