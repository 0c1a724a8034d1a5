"""Models from a hub, through its own variables."""

import pytest

from tests.support.mock_hub import COMMIT, TOKEN, mock_hub
from tests.support.servers import ServerProcess


@pytest.fixture
def files(tiny_model, gguf):
    return {path.name: path for path in tiny_model().iterdir()} | {"quants/tiny.gguf": gguf}


def variables(endpoint, home, **others):
    isolated = {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "NO_PROXY": "*"}
    return {"HF_ENDPOINT": endpoint, "HF_TOKEN": "", "HF_HUB_OFFLINE": "0", **isolated, **others}


@pytest.mark.parametrize("model", ["org/open", "org/open/quants/tiny.gguf"])
def test_a_model_downloads_and_then_loads_with_no_network(files, tmp_path, model):
    with mock_hub(files) as endpoint:
        env = variables(endpoint, tmp_path)
        with ServerProcess(model, "--revision", "v1", env=env) as server:
            online = server.client.get_model()
    assert (online.model, online.revision) == (model, COMMIT)
    with ServerProcess(model, "--revision", "v1", env=env) as server:
        assert server.client.get_model() == online


def test_the_offline_variable(files, tmp_path, fails_to_start):
    model = "org/open/quants/tiny.gguf"
    with mock_hub(files) as endpoint:
        offline = variables(endpoint, tmp_path, HF_HUB_OFFLINE="1")
        assert "is not cached" in fails_to_start(model, env=offline)
        with ServerProcess(model, env=variables(endpoint, tmp_path)):
            pass
        with ServerProcess(model, env=offline) as server:
            assert server.client.health()


def test_a_gated_model_needs_the_token(files, tmp_path, fails_to_start):
    model = "org/gated/quants/tiny.gguf"
    with mock_hub(files) as endpoint:
        assert "set HF_TOKEN" in fails_to_start(model, env=variables(endpoint, tmp_path))
        with ServerProcess(model, env=variables(endpoint, tmp_path, HF_TOKEN=TOKEN)) as server:
            assert server.client.health()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("org/absent/quants/tiny.gguf", "neither on disk nor on the hub"),
        ("org/open/other.gguf", "has no file other.gguf"),
        ("org/open/quants/tiny.gguf --revision v9", "has no revision v9"),
    ],
)
def test_what_the_hub_does_not_have(files, tmp_path, fails_to_start, arguments, complaint):
    with mock_hub(files) as endpoint:
        assert complaint in fails_to_start(*arguments.split(), env=variables(endpoint, tmp_path))
