"""Make the transformers backend take a slower path than it would."""

from unittest import mock

from tokenwire_backends.transformers import paths
from tokenwire_backends.transformers.loading import setup


def torch_alone():
    """Load as on a device that has no kernels, such as an Apple GPU."""
    return mock.patch.object(setup, "_obstacle_to_kernels", return_value="is not wanted")


def only_path(name):
    ladder = paths._ladder
    return mock.patch.object(paths, "_ladder", lambda s: (p for p in ladder(s) if p[0] == name))
