"""The modules of sentence-transformers that follow a model's transformer."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenwire_backends.errors import LoadError
from tokenwire_backends.loading.pooling_keys import MODE_SWITCHES, MODULE_KEYS, check_keys
from tokenwire_backends.loading.sources import Source, read_json

_SERVED = "a Transformer and then a LogitScore, or a Pooling, any Dense layers and a Normalize"
_MAY_FOLLOW = {
    "Transformer": ("Pooling", "LogitScore"),
    "Pooling": ("Dense", "Normalize"),
    "Dense": ("Dense", "Normalize"),
}
_DEFAULT_INPUTS = {"Pooling": "token_embeddings", "LogitScore": "causal_logits"}


@dataclass(frozen=True)
class DenseLayer:
    weights: Path
    in_features: int
    out_features: int
    bias: bool
    activation: str  # This is the name of a class in `torch.nn`.


@dataclass
class Modules:
    """What turns the transformer's output into the model's. A classifier needs none of it."""

    output: str  # This is sentence-transformers' name for what the last module gives.
    modes: tuple[str, ...] = ()
    pools_prompt: bool = True
    dense: list[DenseLayer] = field(default_factory=list)
    normalizes: bool = False
    # A language model's score is the logit of the first, less that of the second if there is one.
    score_tokens: tuple[int, ...] = ()
    paths: list[Path] = field(default_factory=list)


def list_modules(name: str, source: Source) -> list[tuple[str, str]]:
    """Return the kind and the folder of each module after the transformer."""
    modules: list[tuple[str, str]] = []
    for each in read_json(source.path / "modules.json"):
        kind = each["type"].rpartition(".")[2]
        if not each["type"].startswith("sentence_transformers."):
            what = f"{name} has the module {each['type']}, which is its own code"
            raise LoadError(f"{what}; serve a model with only sentence-transformers' modules")
        if kind == "Dropout":
            continue
        if kind not in (_MAY_FOLLOW.get(modules[-1][0], ()) if modules else ("Transformer",)):
            raise LoadError(f"{name} has a {kind} module; serve a model with only {_SERVED}")
        if not modules and Path(each["path"]).parts:
            hint = "load it and save it again with sentence-transformers"
            raise LoadError(f"{name} keeps its transformer in {each['path']}; {hint}")
        modules.append((kind, each["path"]))
    return modules[1:]


def read_modules(name: str, source: Source, listed: list[tuple[str, str]], output: str) -> Modules:
    """Read the `listed` modules. `output` is the name of what the transformer gives."""
    modules = Modules(output)
    for kind, folder in listed:
        source.fetch([f"{folder}/config.json", f"{folder}/model.safetensors"])
        path, where = source.path / folder / "config.json", f"{folder}/config.json of {name}"
        if kind != "Normalize":
            if not path.exists():
                raise LoadError(f"{name} lacks {folder}/config.json; get all its files")
            modules.paths.append(path)
        check_keys(where, config := read_json(path), MODULE_KEYS[kind])
        reads = config.get("module_input_name", _DEFAULT_INPUTS.get(kind, "sentence_embedding"))
        if reads != modules.output:
            what = f"the {kind} module of {name} reads {reads}, and follows {modules.output}"
            raise LoadError(f"{what}; serve a model whose modules each read the one before")
        modules.output = config.get("module_output_name") or reads
        if kind == "Pooling":
            modules.output, modules.modes = "sentence_embedding", _modes(name, config)
            modules.pools_prompt = config.get("include_prompt", True)
        elif kind == "LogitScore":
            tokens = (config["true_token_id"], config.get("false_token_id"))
            modules.output = "scores"
            modules.score_tokens = tuple(token for token in tokens if token is not None)
        elif kind == "Dense":
            modules.dense.append(layer := _dense_layer(name, source, folder, config))
            modules.paths.append(layer.weights)
        else:
            modules.normalizes = True
    return modules


def torch_class(name: str, path: str) -> str:
    """Return the name of the class at `path`, which must be one of torch's."""
    if not path.startswith("torch.nn."):
        raise LoadError(f"{name} has the activation {path}; serve a model with one of torch.nn")
    return path.rpartition(".")[2]


def _modes(name: str, pooling: dict[str, Any]) -> tuple[str, ...]:
    switched = [mode for mode, key in MODE_SWITCHES.items() if pooling.get(key)]
    named = pooling.get("pooling_mode") or switched or "mean"
    modes = (named,) if isinstance(named, str) else tuple(named)
    if unknown := set(modes) - MODE_SWITCHES.keys():
        known = ", ".join(MODE_SWITCHES)
        raise LoadError(f"{name} has the pooling mode {min(unknown)}; use one of {known}")
    return modes


def _dense_layer(name: str, source: Source, folder: str, config: dict[str, Any]) -> DenseLayer:
    if not (weights := source.path / folder / "model.safetensors").exists():
        source.fetch([f"{folder}/pytorch_model.bin"])
        if not (weights := weights.with_name("pytorch_model.bin")).exists():
            raise LoadError(f"{name} lacks {folder}/model.safetensors; get all its files")
    activation = torch_class(name, config.get("activation_function", "torch.nn.Tanh"))
    sizes = config["in_features"], config["out_features"]
    return DenseLayer(weights, *sizes, config.get("bias", True), activation)
