"""What a model's folder says of how to embed or rerank with it, in sentence-transformers' files."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenwire_backends.errors import LoadError
from tokenwire_backends.loading.sources import Source, read_json
from tokenwire_backends.pooling import Frame, PoolingInfo

# An older file has a switch for each mode. Several modes are concatenated in this order.
_MODE_SWITCHES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Sigmoid")


@dataclass(frozen=True, kw_only=True)
class PoolingFiles:
    info: PoolingInfo
    modes: tuple[str, ...]  # A model with none has a classification head of its own.
    dense_folders: tuple[Path, ...]  # These layers follow the pooling, in order.
    trained_length: int | None
    paths: tuple[Path, ...]  # These files change the outputs, and so the fingerprint.


def read_pooling(name: str, source: Source, config: Any, tokenizer: Any) -> PoolingFiles | None:
    """Return `None` for a model that neither embeds nor reranks."""
    listing = source.path / "modules.json"
    listed = read_json(listing) if listing.exists() else []
    modules = [(each["type"].rpartition(".")[2], each["path"]) for each in listed]
    classifies = any(head.endswith("SequenceClassification") for head in config.architectures or ())
    if not (classifies or "Pooling" in dict(modules)):
        return None
    pooling, dense, normalizes = _read_modules(name, source, modules)
    own_files = ("config_sentence_transformers.json", "sentence_bert_config.json")
    about, encoder = (read_json(source.path / file) for file in own_files)
    if "message" in (encoder.get("modality_config") or ()):
        raise LoadError(f"{name} lays out its inputs with a chat template; serve another model")
    modes = _modes(name, read_json(pooling / "config.json")) if pooling else ()
    width = config.get_text_config().hidden_size * len(modes) if pooling else config.num_labels
    width = read_json(dense[-1] / "config.json")["out_features"] if dense else width
    reranks = not pooling or about.get("model_type") == "CrossEncoder"
    if reranks and width != 1:
        hint = "serve a reranker, which has one"
        raise LoadError(f"{name} is a classifier with {width} labels; {hint}")
    prompts = {key: text or "" for key, text in (about.get("prompts") or {}).items()}
    info = PoolingInfo(
        dimensions=0 if reranks else width,
        frame=_frame(tokenizer, pair=reranks),
        normalizes=normalizes,
        sigmoid=reranks and _activation(name, config, about) == "Sigmoid",
        lowercases=bool(encoder.get("do_lower_case")),
        prompts=prompts,
        default_prompt=about.get("default_prompt_name") or "",
    )
    if info.default_prompt not in (*prompts, ""):
        raise LoadError(f"the default prompt of {name} is not among its prompts; add it to them")
    if pooling and not read_json(pooling / "config.json").get("include_prompt", True):
        info = replace(info, pools_prompt=not any(prompts.values()))
    paths = [listing, *(source.path / file for file in own_files)]
    paths += (path for folder in (pooling, *dense) if folder for path in _layer_files(folder))
    return PoolingFiles(
        info=info,
        modes=modes,
        dense_folders=dense,
        trained_length=encoder.get("max_seq_length") or tokenizer.model_max_length,
        paths=tuple(filter(Path.exists, paths)),
    )


def _read_modules(
    name: str, source: Source, modules: list[tuple[str, str]]
) -> tuple[Path | None, tuple[Path, ...], bool]:
    """Return the pooling's folder, those of the dense layers, and whether it ends normalized."""
    rest = [module for module in modules if module[0] != "Dropout"][1:]
    if normalizes := any(kind == "Normalize" for kind, _ in rest[-1:]):
        rest.pop()
    for index, (kind, folder) in enumerate(rest):
        if kind != ("Dense" if index else "Pooling"):
            known = "a pooling, any dense layers and then normalizing"
            raise LoadError(f"{name} has a {kind} module; serve a model with only {known}")
        source.fetch([f"{folder}/config.json", f"{folder}/model.safetensors"])
        if not (source.path / folder / "config.json").exists():
            raise LoadError(f"{name} lacks {folder}/config.json; get all its files")
        if index and not (source.path / folder / "model.safetensors").exists():
            source.fetch([f"{folder}/pytorch_model.bin"])
    folders = tuple(source.path / folder for _, folder in rest)
    return folders[0] if folders else None, folders[1:], normalizes


def _layer_files(folder: Path) -> list[Path]:
    """Return a layer's configuration, and then its weights if it has any."""
    weights = (folder / file for file in ("model.safetensors", "pytorch_model.bin"))
    return [folder / "config.json", *list(filter(Path.exists, weights))[:1]]


def _modes(name: str, pooling: dict[str, Any]) -> tuple[str, ...]:
    switched = [mode for mode, key in _MODE_SWITCHES.items() if pooling.get(f"pooling_mode_{key}")]
    named = pooling.get("pooling_mode") or switched or "mean"
    modes = (named,) if isinstance(named, str) else tuple(named)
    if unknown := set(modes) - _MODE_SWITCHES.keys():
        known = ", ".join(_MODE_SWITCHES)
        raise LoadError(f"{name} has the pooling mode {min(unknown)}; use one of {known}")
    return modes


def _activation(name: str, config: Any, about: dict[str, Any]) -> str:
    """Each release of sentence-transformers has had its own place for it."""
    places = (
        about.get("activation_fn"),
        (getattr(config, "sentence_transformers", None) or {}).get("activation_fn"),
        getattr(config, "sbert_ce_default_activation_function", None),
    )
    activation: str = next(filter(None, places), "Sigmoid").rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        raise LoadError(f"{name} scores with {activation}; use {' or '.join(_ACTIVATIONS)}")
    return activation


def _frame(tokenizer: Any, *, pair: bool) -> Frame:
    """Read the frame off an example, since tokenizers describe it in many ways."""
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    example = backend.encode("a", "b" if pair else None)
    ids, sides = tuple(example.ids), example.sequence_ids
    first = [index for index, side in enumerate(sides) if side == 0]
    if not pair:
        return Frame(before=ids[: first[0]], after=ids[first[-1] + 1 :])
    second, gap = [index for index, side in enumerate(sides) if side == 1], first[-1] + 1
    has_types = "token_type_ids" in tokenizer.model_input_names and 1 in example.type_ids
    second_type_from = example.type_ids.index(1) - gap if has_types else None
    return Frame(ids[: first[0]], ids[gap : second[0]], ids[second[-1] + 1 :], second_type_from)
