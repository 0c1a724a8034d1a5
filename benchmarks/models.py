"""The models that the benchmark runs."""

from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.shapes import SHAPES, shape_model
from tools.artifacts import TEST_MODEL, gguf_model, hub_model

MODELS = {
    "135m": TEST_MODEL,
    "360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
GGUF_MODELS = {"1.7b": MODELS["1.7b"], "3b": "HuggingFaceTB/SmolLM3-3B"}
GGUF_MODELS |= {shape: shape for shape in ("hybrid", "expert")}


def short_name(model: str) -> str:
    return model.rpartition("/")[2].removesuffix("-Instruct")


def model_folder(model: str) -> Path:
    """Return the checkpoint of a shape or of a hub model."""
    return shape_model(model) if model in SHAPES else hub_model(model)


def model_file(model: str, kind: str) -> Path:
    return gguf_model(kind, model, model_folder)


def load_tokenizer(model: str) -> Tokenizer:
    return Tokenizer.from_file(str(model_folder(model) / "tokenizer.json"))
