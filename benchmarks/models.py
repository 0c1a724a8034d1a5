"""The models that the benchmark runs."""

from tokenizers import Tokenizer

from tools.artifacts import TEST_MODEL, hub_model

MODELS = {
    "135m": TEST_MODEL,
    "360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}


def short_name(model: str) -> str:
    return model.rpartition("/")[2].removesuffix("-Instruct")


def load_tokenizer(model: str) -> Tokenizer:
    return Tokenizer.from_file(str(hub_model(model) / "tokenizer.json"))
