"""What a model's folder says of how to embed or rerank with it, in sentence-transformers' files."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenizers import normalizers

from tokenwire_backends.errors import LoadError
from tokenwire_backends.loading import pooling_keys as keys
from tokenwire_backends.loading.pooling_modules import (
    Modules,
    list_modules,
    read_modules,
    torch_class,
)
from tokenwire_backends.loading.sources import Source, read_json
from tokenwire_backends.loading.templates import folder_templates
from tokenwire_backends.pooling import Frame, InputTemplate, PoolingInfo

_ACTIVATIONS = ("Identity", "Sigmoid")
_ABOUT_FILE = "config_sentence_transformers.json"
# Early releases named the transformer's file after its architecture, and its keys otherwise.
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_RENAMED = {
    "model_args": "model_kwargs",
    "tokenizer_args": "processor_kwargs",
    "config_args": "config_kwargs",
}
_TEMPLATE_FILES = ("tokenizer_config.json", "chat_template.*", "additional_chat_templates/*")


@dataclass(frozen=True, kw_only=True)
class PoolingFiles:
    name: str
    task: str  # This is a key of `pooling_keys.TASKS`.
    modules: Modules
    trained_length: int | None
    config_overrides: Mapping[str, Any]  # These are already in the model's configuration.
    own_class: str  # This is the class that `auto_map` names for the task, if any.
    # If true, the architecture's name stands for `own_class`, so an engine that knows it is right.
    has_own_architecture: bool
    transformers_versions: str  # This is a version specifier, or empty.
    paths: tuple[Path, ...]  # These files change the outputs, and so the fingerprint.
    _info: PoolingInfo  # Its `dimensions` is the saved `truncate_dim`, or 0.

    @property
    def modes(self) -> tuple[str, ...]:
        """Return the pooling modes. A model with none has a head of its own."""
        return self.modules.modes

    @property
    def reranks(self) -> bool:
        return self.modules.output == "scores"

    def info(self, width: int) -> PoolingInfo:
        """Return the info of a model whose last module gives `width` values."""
        if self.reranks:
            _check_labels(self.name, width)
            return replace(self._info, dimensions=0)
        return replace(self._info, dimensions=min(self._info.dimensions or width, width))

    def check_for_native_engine(self, engine: str) -> None:
        """Raise unless an engine with its own model code and pooling gives the model's outputs."""
        if self.own_class and not self.has_own_architecture:
            what = f"run the class {self.own_class} of its auto_map"
        elif self.config_overrides:
            what = f"apply its config_kwargs.{min(self.config_overrides)}"
        elif self.modes not in ((), ("cls",), ("mean",), ("lasttoken",)):
            what = f"pool by {' and '.join(self.modes)}"
        elif not self._info.pools_prompt:
            what = "leave its prompt out of the pooling"
        else:
            return
        hint = f"serve {self.name} with --backend transformers"
        raise LoadError(f"{engine} cannot {what}, as {self.name} needs; {hint}")


def read_pooling(name: str, source: Source, config: Any, tokenizer: Any) -> PoolingFiles | None:
    """Return `None` for a model that neither embeds nor reranks.

    What the files say of `config` and of `tokenizer` is applied to them.
    """
    heads = config.architectures or ()
    if (listing := source.path / "modules.json").exists():
        listed = list_modules(name, source)
        about, encoder, paths = _read_settings(name, source.path)
    elif any(head.endswith("SequenceClassification") for head in heads):
        # Without a list of modules, sentence-transformers reads none of its other files.
        listed, about, paths = [], {"model_type": "CrossEncoder"}, []
        encoder = {"transformer_task": "sequence-classification"}
        if folder_templates(source.path, tokenizer):
            encoder["modality_config"] = {"message": {}}
    else:
        return None
    task = encoder["transformer_task"]
    modules = read_modules(name, source, listed, keys.TASKS[task].feature)
    reranks = about.get("model_type") == "CrossEncoder"
    if modules.output != (wanted := "scores" if reranks else "sentence_embedding"):
        what = f"the modules of {name} end with {modules.output}"
        raise LoadError(f"{what}; serve a model whose last module gives {wanted}")
    if reranks and modules.normalizes:
        raise LoadError(f"{name} has a Normalize module after its score; serve another reranker")
    overrides = _override_config(name, config, encoder.get("config_kwargs") or {})
    if task == "sequence-classification":
        _check_labels(name, config.num_labels)
    if encoder.get("do_lower_case"):
        _lowercase_first(tokenizer.backend_tokenizer)
    if template := _template(name, source.path, tokenizer, encoder):
        paths += (path for files in _TEMPLATE_FILES for path in sorted(source.path.glob(files)))

    prompts = {key: text or "" for key, text in (about.get("prompts") or {}).items()}
    for_tokenizer = encoder.get("processor_kwargs") or {}
    info = PoolingInfo(
        dimensions=about.get("truncate_dim") or 0,
        frame=Frame() if template else _frame(tokenizer, pair=reranks),
        template=template,
        cuts_start=for_tokenizer.get("truncation_side", tokenizer.truncation_side) == "left",
        normalizes=modules.normalizes,
        sigmoid=reranks and _activation(name, config, about) == "Sigmoid",
        prompts=prompts,
        default_prompt=about.get("default_prompt_name") or "",
        # sentence-transformers does not know where a template puts the prompt, and pools it.
        pools_prompt=modules.pools_prompt or bool(template) or not any(prompts.values()),
    )
    if info.default_prompt not in (*prompts, ""):
        raise LoadError(f"the default prompt of {name} is not among its prompts; add it to them")
    auto_map = getattr(config, "auto_map", None) or {}
    own_classes = {str(reference).rpartition(".")[2] for reference in auto_map.values()}
    versions = (about.get("requirements") or {}).get("transformers", "")
    return PoolingFiles(
        name=name,
        task=task,
        modules=modules,
        trained_length=_trained_length(encoder) or tokenizer.model_max_length,
        config_overrides=overrides,
        own_class=auto_map.get(keys.TASKS[task].auto_class, ""),
        has_own_architecture="AutoConfig" in auto_map and not own_classes.isdisjoint(heads),
        transformers_versions=versions if isinstance(versions, str) else versions["specifier"],
        paths=tuple(filter(Path.exists, [listing, *paths, *modules.paths])),
        _info=info,
    )


def _read_settings(name: str, folder: Path) -> tuple[dict[str, Any], dict[str, Any], list[Path]]:
    """Return the settings of the whole model, those of its transformer, and their files."""
    about = read_json(folder / _ABOUT_FILE)
    keys.check_keys(f"{_ABOUT_FILE} of {name}", about, keys.MODEL_KEYS)
    candidates = [folder / f"sentence_{family}_config.json" for family in _FAMILIES]
    path = next(filter(read_json, candidates), candidates[0])
    encoder = {_RENAMED.get(key, key): value for key, value in read_json(path).items()}
    task = encoder.setdefault("transformer_task", "feature-extraction")
    where = f"{path.name} of {name}"
    keys.check_keys(where, {"transformer_task": task}, {"transformer_task": tuple(keys.TASKS)})
    keys.check_keys(where, encoder, keys.transformer_keys(task))
    return about, encoder, [folder / _ABOUT_FILE, path]


def _check_labels(name: str, labels: int) -> None:
    if labels != 1:
        hint = "serve a reranker, which has one"
        raise LoadError(f"{name} is a classifier with {labels} labels; {hint}")


def _override_config(name: str, config: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Apply `config_kwargs`, and return those that change the configuration."""
    changes = {}
    for key, value in arguments.items():
        if key in keys.INERT_LOADING_KEYS:
            continue
        if not hasattr(config, key) or key in getattr(config, "sub_configs", ()):
            what = f"the config_kwargs of {name} set {key}, which is no plain key of config.json"
            raise LoadError(f"{what}; make the change in config.json, and remove it")
        if getattr(config, key) != value:
            changes[key] = value
            setattr(config, key, value)
    return changes


def _lowercase_first(tokenizer: Any) -> None:
    """In the normalizer this leaves special tokens alone, which `str.lower` would not."""
    steps = [normalizers.Lowercase(), tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])


def _template(
    name: str, folder: Path, tokenizer: Any, encoder: dict[str, Any]
) -> InputTemplate | None:
    if (message := (encoder.get("modality_config") or {}).get("message")) is None:
        return None
    given = (encoder.get("processing_kwargs") or {}).get("chat_template") or {}
    variables = {key: value for key, value in given.items() if key not in keys.TEMPLATE_ARGUMENTS}
    arguments = {key: value for key, value in given.items() if key not in variables}
    sanitizes = read_json(folder / "tokenizer_config.json").get("sanitize_control_tokens")
    arguments.setdefault("sanitize_control_tokens", sanitizes)
    keys.check_keys(f"the chat template of {name}", arguments, keys.TEMPLATE_ARGUMENTS)
    chosen = given.get("chat_template") or "default"
    # The argument is a template's name, or else its text.
    source = folder_templates(folder, tokenizer).get(chosen, chosen if "{" in chosen else None)
    if not source:
        raise LoadError(f"{name} lacks its {chosen} chat template; get all its files")
    return InputTemplate(
        source=source,
        variables={**tokenizer.special_tokens_map, **variables},
        takes_parts={"flat": False, "structured": True}.get(message.get("format")),
        add_generation_prompt=given.get("add_generation_prompt", False),
        keeps_suffix=given.get("restore_suffix", True),
    )


def _trained_length(encoder: dict[str, Any]) -> int | None:
    """The places are in sentence-transformers' order of precedence."""
    calls = encoder.get("processing_kwargs") or {}
    templated = "message" in (encoder.get("modality_config") or ())
    order = ("chat_template", "text", "common") if templated else ("common", "text")
    places = (
        *((calls.get(key) or {}).get("max_length") for key in order),
        (encoder.get("processor_kwargs") or {}).get("model_max_length"),
        encoder.get("max_seq_length"),
    )
    return next(filter(None, places), None)


def _activation(name: str, config: Any, about: dict[str, Any]) -> str:
    """Each release of sentence-transformers has had its own place for it."""
    places = (
        about.get("activation_fn"),
        (getattr(config, "sentence_transformers", None) or {}).get("activation_fn"),
        getattr(config, "sbert_ce_default_activation_function", None),
    )
    activation = torch_class(name, next(filter(None, places), "torch.nn.Sigmoid"))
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
