"""The models and the commit that the benchmark is pinned to."""

from tokenizers import Tokenizer

from tools.artifacts import commit_source, hub_model

MODELS = {
    "360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
RELEASED_COMMIT = "5e5f42b"


def short_name(model: str) -> str:
    return model.rpartition("/")[2].removesuffix("-Instruct")


def load_tokenizer(model: str) -> Tokenizer:
    return Tokenizer.from_file(str(hub_model(model) / "tokenizer.json"))


def released_text(path: str) -> str:
    """Read a file as it was released, so that later edits do not move the figures."""
    return (commit_source(RELEASED_COMMIT) / path).read_text(encoding="utf-8")
