"""Each way in which people name a model finds its files and its engine, or lists the choices."""

import json
import sys
from pathlib import Path

import pytest

from tests.support.mock_hub import COMMIT, mock_hub, variables
from tests.support.servers import ServerProcess, run_command
from tokenwire_backends import LoadError
from tokenwire_backends.loading.names import Location, locate, public_name
from tokenwire_backends.loading.sources import gguf_file, is_gguf, model_folder

HUB = "https://huggingface.co"
QUANTIZATIONS = [
    *("config.json", "README.md", "mmproj-F16.gguf", "imatrix_unsloth.gguf", "mtp-Tiny-Q2_K.gguf"),
    *(f"Tiny-1.5B-{tag}.gguf" for tag in ("Q2_K", "Q2_K_L", "Q4_K_M", "UD-Q4_K_M", "UD-Q4_K_XL")),
    *("Tiny-1.5B-BF16.gguf", "Tiny-1.5B-IQ3_M-imatrix.gguf"),
    *(f"Q8_0/Tiny-1.5B-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)),
]
CHOICES = "Q8_0, BF16, IQ3_M-imatrix, Q2_K, Q2_K_L, Q4_K_M, UD-Q4_K_M, UD-Q4_K_XL"


def write(folder, names):
    """Make files that hold their own names, and return them by name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"GGUF {name}" if name.lower().endswith(".gguf") else name)
    return {name: folder / name for name in names}


def resolve(names, env):
    program = Path(__file__).parents[1] / "engines/programs/resolve_names.py"
    result = run_command(program, *names, command=[sys.executable], env=env)
    assert result.returncode == 0, result.stderr
    return dict(zip(names, json.loads(result.stdout), strict=True))


@pytest.mark.parametrize(
    ("name", "path", "revision", "tag"),
    [
        ("org/repo/", "", None, ""),
        ("org/repo:q4_k_m", "", None, "q4_k_m"),
        ("hf.co/org/repo:Q4_K_M", "", None, "Q4_K_M"),
        ("huggingface.co/org/repo", "", None, ""),
        ("http://www.HuggingFace.co/org/repo/#usage", "", None, ""),
        (f"{HUB}/org/repo.git", "", None, ""),
        (f"{HUB}/org/repo/discussions/3", "", None, ""),
        (f"{HUB}/org/repo?show_file_info=Q8%2Fa.gguf", "Q8/a.gguf", None, ""),
        (f"{HUB}/org/repo/tree/v1", "", "v1", ""),
        (f"{HUB}/org/repo/tree/main:Q8_0", "", "main", "Q8_0"),
        (f"{HUB}/org/repo/tree/4.0bpw/Q8_0/", "Q8_0", "4.0bpw", ""),
        (f"{HUB}/org/repo/tree/refs%2Fpr%2F3", "", "refs/pr/3", ""),
        (f"{HUB}/org/repo/commit/{COMMIT}", "", COMMIT, ""),
        (f"{HUB}/org/repo/blob/refs/pr/3/a%20b.gguf", "a b.gguf", "refs/pr/3", ""),
        (f"{HUB}/org/repo/blob/main/config.json", "", "main", ""),
        (f"{HUB}/org/repo/resolve/main/Q8/a.gguf?download=true", "Q8/a.gguf", "main", ""),
        (f"{HUB}/org/repo/resolve/v1/model.safetensors?download=true", "", "v1", ""),
        ("hf://org/repo@v1/a.gguf", "a.gguf", "v1", ""),
        ("https://mirror.example/hub/org/repo/tree/v1", "", "v1", ""),
    ],
)
def test_a_hub_name_or_url(monkeypatch, name, path, revision, tag):
    monkeypatch.setenv("HF_ENDPOINT", "https://mirror.example/hub/")
    assert locate(name, None) == Location(Path(path), "org/repo", revision, tag)


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        (f"{HUB}/org/repo/tree/v2", "names the revision v2, and --revision v1"),
        (f"{HUB}/datasets/org/repo", "not a model's page"),
        ("https://example.com/a.gguf?key=secret", r"example\.com/a\.gguf is not on the hub"),
        ("org/repo/../a.gguf", "does not exist"),
        ("models/a.gguf", "does not exist"),
        ("./absent:Q4_K_M", "does not exist"),
    ],
)
def test_a_name_that_cannot_be_meant(name, complaint):
    with pytest.raises(LoadError, match=complaint):
        locate(name, "v1")


def test_the_public_name_holds_no_path_and_no_query(tmp_path):
    assert public_name(f"{tmp_path}:Q8_0") == f"{tmp_path.name}:Q8_0"
    assert public_name(f"{HUB}/org/repo/resolve/v1/a.gguf?download=true") == "org/repo/a.gguf"
    assert public_name("hf.co/org/repo:Q8_0") == "org/repo:Q8_0"
    assert public_name("my_loops:generate") == "my_loops:generate"


@pytest.mark.parametrize(
    ("suffix", "file"),
    [
        (":Q4_K_M", "Tiny-1.5B-Q4_K_M.gguf"),
        (":ud-q4_k_m", "Tiny-1.5B-UD-Q4_K_M.gguf"),
        (":Q4_K_XL", "Tiny-1.5B-UD-Q4_K_XL.gguf"),
        (":q2_k", "Tiny-1.5B-Q2_K.gguf"),
        (":IQ3_M", "Tiny-1.5B-IQ3_M-imatrix.gguf"),
        (":Tiny-1.5B-BF16.gguf", "Tiny-1.5B-BF16.gguf"),
        (":Q8_0", "Q8_0/Tiny-1.5B-Q8_0-00001-of-00002.gguf"),
        ("/Q8_0", "Q8_0/Tiny-1.5B-Q8_0-00001-of-00002.gguf"),
        ("/Q8_0/Tiny-1.5B-Q8_0-00002-of-00002.gguf", "Q8_0/Tiny-1.5B-Q8_0-00001-of-00002.gguf"),
    ],
)
def test_one_model_of_a_folder(tmp_path, suffix, file):
    files = write(tmp_path, QUANTIZATIONS)
    assert is_gguf(f"{tmp_path}{suffix}", None)
    assert gguf_file(f"{tmp_path}{suffix}", None).path == files[file]


@pytest.mark.parametrize(
    ("suffix", "complaint"), [("", "names 8 GGUF models"), (":F16", "matches no GGUF file")]
)
def test_the_choices_are_listed(tmp_path, suffix, complaint):
    write(tmp_path, QUANTIZATIONS)
    with pytest.raises(LoadError, match=f"{complaint};.* one of {CHOICES}$"):
        gguf_file(f"{tmp_path}{suffix}", None)


def test_files_of_one_name_are_told_apart_by_their_folders(tmp_path):
    files = write(tmp_path, ["Q4_0/model.gguf", "Q8_0/model.gguf", "Q8_0/._model.gguf"])
    assert gguf_file(f"{tmp_path}:q8_0", None).path == files["Q8_0/model.gguf"]
    with pytest.raises(LoadError, match=r"one of Q4_0/model, Q8_0/model$"):
        gguf_file(str(tmp_path), None)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a.GGUF", "mmproj-a.gguf"], True),
        (["a.gguf", "config.json"], True),
        (["a.gguf", "config.json", "model.safetensors"], False),
        (["a.gguf", "config.json", "pytorch_model-00001-of-00002.bin"], False),
    ],
)
def test_a_folder_stands_for_gguf_unless_it_has_other_weights(tmp_path, names, expected):
    write(tmp_path, names)
    assert is_gguf(str(tmp_path), None) == expected


@pytest.mark.parametrize("others", [[], ["config.json"], ["adapter.gguf"]])
def test_an_adapter_as_the_model_points_to_the_flag(tmp_path, others):
    write(tmp_path, ["adapter_config.json", "adapter_model.safetensors", *others])
    assert not is_gguf(str(tmp_path), None)
    with pytest.raises(LoadError, match="base model, and add --adapter NAME=FOLDER"):
        model_folder(str(tmp_path), None)


def test_a_git_lfs_pointer_in_place_of_a_part(tmp_path):
    _, second = write(tmp_path, [f"a-0000{part}-of-00002.gguf" for part in (1, 2)]).values()
    second.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(LoadError, match=f"{second.name} .* `git lfs pull`"):
        gguf_file(str(tmp_path), None)


def test_the_folder_of_the_hubs_own_cache(tmp_path):
    folder = tmp_path / "models--org--repo"
    write(folder, ["snapshots/old/config.json", "snapshots/new/config.json"])
    with pytest.raises(LoadError, match=r"has no revision main; .*: new, old$"):
        model_folder(str(folder), None)
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text("new")
    for revision, commit in [(None, "new"), ("old", "old")]:
        source = model_folder(str(folder), revision)
        assert (source.path, source.revision) == (folder / "snapshots" / commit, commit)
    assert public_name(str(folder)) == "org/repo"


def test_names_on_the_hub_resolve_alike_online_and_from_the_cache(tmp_path):
    checkpoint = ["hf/config.json", "hf/model.safetensors", "hf/other.gguf", "hf/onnx/a.json"]
    adapter = ["lora/adapter_config.json", "lora/adapter_model.safetensors"]
    templates = ["hf/chat_template.json", "hf/additional_chat_templates/tool_use.jinja"]
    names = [*(f"gguf/{name}" for name in QUANTIZATIONS), *checkpoint, *templates, *adapter]
    expected = {
        "org/open:q4_k_xl": "GGUF gguf/Tiny-1.5B-UD-Q4_K_XL.gguf",
        "hf.co/org/open:Q8_0": "GGUF gguf/Q8_0/Tiny-1.5B-Q8_0-00001-of-00002.gguf",
        f"{HUB}/org/open/tree/v1/gguf/Q8_0": "GGUF gguf/Q8_0/Tiny-1.5B-Q8_0-00001-of-00002.gguf",
        f"{HUB}/org/open/blob/v1/hf/config.json": ["hf/model.safetensors"],
    }
    refused = {
        "org/open/gguf": f"one of {CHOICES}",
        "org/open/lora": "--adapter NAME=FOLDER",
        "org/absent:Q8_0": "neither on disk nor on the hub",
        "org/gated:BF16": "set HF_TOKEN",
        f"{HUB}/org/open/tree/v9": "has no revision v9",
    }
    with mock_hub(write(tmp_path / "repo", names)) as endpoint:
        results = resolve([*expected, *refused], variables(endpoint, tmp_path))
    for name, complaint in refused.items():
        assert complaint in results.pop(name)
    assert results == expected
    snapshot = tmp_path / "hub/models--org--open/snapshots" / COMMIT
    fetched = {str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()}
    quantized = {name for name in names if "Q8_0" in name or "Q4_K_XL" in name}
    assert fetched == {*quantized, *checkpoint[:2], *templates}
    for offline in "01":
        assert resolve(expected, variables(endpoint, tmp_path, HF_HUB_OFFLINE=offline)) == expected


def test_a_repository_of_one_gguf_model_is_served_and_then_needs_no_network(gguf, tmp_path):
    files = write(tmp_path / "repo", ["config.json", "mmproj-F16.gguf"]) | {"tiny-F32.gguf": gguf}
    with (
        mock_hub(files) as endpoint,
        ServerProcess(f"{HUB}/org/open", env=variables(endpoint, tmp_path)) as server,
    ):
        online = server.client.get_model()
    assert (online.model, online.backend, online.revision) == ("org/open", "transformers", COMMIT)
    with ServerProcess("org/open", env=variables(endpoint, tmp_path)) as server:
        assert server.client.get_model() == online
