"""Models from a hub, through its own variables."""

import fcntl
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.mock_hub import COMMIT, TOKEN, mock_hub, variables
from tests.support.servers import TOKENWIRE, ServerProcess, eventually, run_command
from tokenwire_backends import LoadError
from tokenwire_backends.loading.sources import Source, model_weights


@pytest.fixture
def files(tiny_model, gguf):
    return {path.name: path for path in tiny_model().iterdir()} | {"quants/tiny.gguf": gguf}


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


def test_a_download_that_is_cut_short_leaves_nothing_behind(files, tmp_path):
    model = "org/open/quants/tiny.gguf"
    with mock_hub(files, stalls=["tiny.gguf"]) as endpoint:
        command = [*TOKENWIRE, "serve", model, "--listen=127.0.0.1:0"]
        with subprocess.Popen(command, env=os.environ | variables(endpoint, tmp_path)) as process:
            try:
                [partial] = eventually(lambda: list(tmp_path.rglob("*.incomplete")))
            finally:
                process.terminate()
    assert (process.returncode, partial.exists()) == (0, False)

    # SIGKILL leaves such a file. Of the other two, one is locked and one has only just grown.
    killed, locked, growing = (partial.with_name(f"{etag}.0.incomplete") for etag in "abc")
    for path in (killed, locked, growing):
        path.touch()
        os.utime(path, (2**32, 2**32) if path is growing else (0, 0))
    with (
        mock_hub(files) as endpoint,
        (tmp_path / "hub/.locks/models--org--open/b.lock").open("w") as lock,
    ):
        fcntl.flock(lock, fcntl.LOCK_EX)
        env = variables(endpoint, tmp_path)
        with ServerProcess(model, "--log-format=json", env=env) as server:
            assert {json.loads(line)["level"] for line in server.log.splitlines()} == {"INFO"}
    assert set(tmp_path.rglob("*.incomplete")) == {locked, growing}


def find_weights(endpoint, home, **others):
    """Run the step of a start that finds the weights, without the seconds that an engine takes."""
    program = (
        "from tokenwire_backends.loading.sources import model_folder, model_weights;"
        "print(*model_weights('org/open', model_folder('org/open', None)), sep='\\n')"
    )
    result = run_command(
        "-c", program, command=[sys.executable], env=variables(endpoint, home, **others)
    )
    assert result.returncode == 0, result.stderr
    return list(map(Path, result.stdout.splitlines()))


def repository(folder, indexed, present):
    index = json.dumps({"weight_map": dict(enumerate(indexed))})
    contents = {"config.json": "{}", "model.safetensors.index.json": index}
    folder.mkdir()
    for name in (*contents, *present):
        (folder / name).write_text(contents.get(name, name))
    return {path.name: path for path in folder.iterdir()}


SHARDS = [f"model-{number:05}-of-00002.safetensors" for number in range(3)]


def test_the_index_decides_what_to_fetch_and_the_cache_serves_if_the_hub_is_silent(tmp_path):
    with mock_hub(repository(tmp_path / "repo", SHARDS, [*SHARDS, "model-old.safetensors"])) as hub:
        weights = find_weights(hub, tmp_path)
        assert [path.name for path in weights] == SHARDS
        assert sorted(weights[0].parent.glob("*.safetensors")) == weights
        weights[1].unlink()
        assert find_weights(hub, tmp_path) == weights
        assert weights[1].read_text() == SHARDS[1]
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hub = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert find_weights(hub, tmp_path, HF_HUB_ETAG_TIMEOUT="1") == weights


def test_a_missing_shard_is_named_but_the_index_of_another_model_is_ignored(tmp_path):
    repository(cut := tmp_path / "cut", SHARDS, SHARDS[1:])
    with pytest.raises(LoadError, match=f"lacks {SHARDS[0]}"):
        model_weights("cut", Source(cut))
    files = repository(converted := tmp_path / "converted", SHARDS, ["output.safetensors"])
    assert model_weights("converted", Source(converted)) == [files["output.safetensors"]]
