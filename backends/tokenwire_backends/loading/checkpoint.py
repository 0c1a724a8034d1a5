"""A model in the hub's folder format: its configuration, tokenizer and defaults, before weights."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoConfig, AutoTokenizer

from tokenwire_backends.errors import LoadError, first_line
from tokenwire_backends.interface import ModelInfo
from tokenwire_backends.loading.damage import blame_a_file, check_weights
from tokenwire_backends.loading.generation_config import Decoding, read_generation_config
from tokenwire_backends.loading.pooling_files import read_pooling
from tokenwire_backends.loading.sources import model_folder, model_weights, read_json
from tokenwire_backends.loading.templates import folder_templates
from tokenwire_backends.loading.tokenizer import HubTokenizer
from tokenwire_backends.options import LoadOptions

SERVABLE = (
    "serve a decoder-only language model, a reranker, or an embedding model with the modules.json "
    "of sentence-transformers"
)
_WINDOW_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length")


class Checkpoint:
    def __init__(
        self, options: LoadOptions, read_config: Callable[[Path], Any] | None = None
    ) -> None:
        """`read_config` is for an engine that knows more configurations than transformers."""
        self.name = name = options.model
        trusted = options.trust_remote_code
        self.source = model_folder(name, options.revision, with_code=trusted)
        if self.source.in_mistral_format and not read_config:
            hint = "use --backend vllm, or convert it to the hub's format"
            raise LoadError(f"{name} has only Mistral's params.json and no config.json; {hint}")
        folder = self.source.path
        read_config = read_config or partial(AutoConfig.from_pretrained, trust_remote_code=trusted)
        with reading(name, "configuration", folder):
            self.config: Any = read_config(folder)
            self._generation = read_generation_config(folder)
        with reading(name, "tokenizer", folder):
            self._tokenizer = read_tokenizer(folder, trusted=trusted)
            # With no files to read, transformers makes a tokenizer of special tokens alone.
            if not self._tokenizer.encode("a", add_special_tokens=False):
                raise LoadError(f"{name} has no tokenizer files; add its tokenizer.json")
        with reading(name, "chat template", folder):
            self._templates = folder_templates(folder, self._tokenizer)
        with reading(name, "pooling configuration", folder):
            self.pooling = read_pooling(name, self.source, self.config, self._tokenizer)
        vocab_size = self.config.get_text_config().vocab_size
        decoded = {} if self.pooling else self._generation
        self.decoding = Decoding(name, decoded, self.end_ids, vocab_size)
        self.image_processing: dict[str, Any] = {}  # It is empty unless images are to be served.
        if hasattr(self.config, "vision_config") and not (options.no_images or self.pooling):
            with reading(name, "image processor", folder):
                self.image_processing = _read_image_processing(folder)

    @cached_property
    def weights(self) -> list[Path]:
        """Return the weights' files, which the first call downloads.

        An engine first judges the configuration, so that a refusal costs no gigabytes.
        """
        weights = model_weights(self.name, self.source)
        check_weights(self.name, weights)
        return weights

    @property
    def folder(self) -> Path:
        """Return the model's folder, once the weights are in it."""
        _ = self.weights
        return self.source.path

    @property
    def window(self) -> int | None:
        return window_of(self.config)

    def tokenizer(self) -> HubTokenizer:
        text = self.config.get_text_config()
        return HubTokenizer(self._tokenizer, text.vocab_size, getattr(text, "bos_token_id", None))

    def info(self, **engine: Any) -> ModelInfo:
        """Return the model info from the files, with the fields that only the engine knows."""
        pooling_paths = self.pooling.paths if self.pooling else ()
        info = ModelInfo(
            end_ids=self.end_ids,
            chat_template=self._templates.get("default"),
            tool_template=self._templates.get("tool_use"),
            sampling_defaults=self.decoding.sampling_defaults,
            stopping_defaults=self.decoding.stopping_defaults,
            stop_sequences=self.decoding.stop_sequences,
            bans=self.decoding.bans,
            fingerprint=self.source.fingerprint([*self.weights, *pooling_paths]),
            revision=self.source.revision,
            tensor_fingerprint=self.source.tensor_fingerprint([*self.weights, *pooling_paths]),
            **engine,
        )
        # Defaults travel in a resume token, but bans do not.
        bans = (sorted(info.bans.ids), sorted(info.bans.first_ids), info.bans.sequences)
        return varied(info, str(bans)) if any(bans) else info

    @property
    def quantization(self) -> str | None:
        return self.quantization_config.get("quant_method")

    @property
    def quantization_config(self) -> dict[str, Any]:
        configs = (self.config, self.config.get_text_config())
        saved = (getattr(config, "quantization_config", None) for config in configs)
        return next(filter(None, saved), {})

    @property
    def end_ids(self) -> frozenset[int]:
        text = self.config.get_text_config()
        # A multimodal model may name the end of a turn only beside its text configuration.
        configured = [getattr(each, "eos_token_id", None) for each in (text, self.config)]
        generation = self._generation
        declared = [generation["eos_token_id"]] if "eos_token_id" in generation else configured
        declared.append(self._tokenizer.eos_token_id)
        ids = [token for ids in declared for token in (ids if isinstance(ids, list) else [ids])]
        if not all(isinstance(token, int | None) for token in ids):
            hint = "write it as an integer or a list of them"
            raise LoadError(f"the eos_token_id of {self.name} is {declared[0]!r}; {hint}")
        return frozenset(token for token in ids if token is not None and token < text.vocab_size)


def window_of(config: Any) -> int | None:
    """Return the longest context that the model is made for."""
    text = config.get_text_config()
    window = next(filter(None, (getattr(text, key, None) for key in _WINDOW_KEYS)), None)
    if window and (rope := rope_of(text)).get("rope_type") == "yarn":
        # Model cards say to add YaRN to the configuration, and leave its window as it was.
        original = rope.get("original_max_position_embeddings", window)
        return max(int(window), int(original * (rope.get("factor") or 1)))
    return window


def rope_of(text_config: Any) -> dict[str, Any]:
    """Return the RoPE parameters of the layers that attend to the whole context, if any."""
    rope = getattr(text_config, "rope_parameters", None) or {}
    return rope.get("full_attention", rope) or {}


def varied(info: ModelInfo, variant: str) -> ModelInfo:
    """Return the info of a model whose answers `variant` changes, with another fingerprint."""
    identity = f"{info.fingerprint} {variant}"
    return replace(info, fingerprint=hashlib.sha256(identity.encode()).hexdigest())


@contextmanager
def reading(model: str, part: str, folder: Path | None = None) -> Iterator[None]:
    """Turn whatever the library raises into a one-line `LoadError`.

    Given the model's `folder`, that names the damaged file.
    """
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            hint = "read it, then pass --trust-remote-code"
            raise LoadError(f"{model} runs code of its own; {hint}") from error
        if "`offload_folder`" in str(error):
            what = f"{model} does not fit --max-memory, and accelerate must write it out anew"
            raise LoadError(f"{what}; set --offload-folder") from error
        if folder:
            blame_a_file(model, part, folder)
        hint = "check that its files are whole and that transformers supports it"
        if "out of memory" in str(error):
            hint = "free the device's memory, or serve a smaller or quantized model"
        raise LoadError(
            f"cannot load the {part} of {model} ({first_line(error)}); {hint}"
        ) from error


def _read_image_processing(folder: Path) -> dict[str, Any]:
    """Older releases of the library save an image processor in a file of its own."""
    own, whole = (
        read_json(folder / f"{name}_config.json") for name in ("preprocessor", "processor")
    )
    return {**own, **whole} if own or "image_processor" in whole else {}


def read_tokenizer(folder: Path, *, trusted: bool = False) -> Any:
    """Return a tokenizer with the `tokenizers` library underneath, as Mistral's own has not."""
    load = partial(
        AutoTokenizer.from_pretrained, folder, trust_remote_code=trusted, mistral_format=False
    )
    if (path := folder / "tokenizer.json").exists():
        # Left to itself, a class of transformers takes only the vocabulary from this file, and
        # splits text by rules of its own, which need not be those that the model was trained with.
        own = tokenizers.Tokenizer.from_file(str(path))
        tokenizer: Any = load(tokenizer_object=own)
        if own.post_processor is not None and tokenizer.is_fast:
            tokenizer.backend_tokenizer.post_processor = own.post_processor
        return tokenizer
    if not (tekken := folder / "tekken.json").exists():
        return load()
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    tokenizer = convert_tekken_tokenizer(str(tekken))
    tokenizer.add_bos_token = True  # Mistral's own does, and the conversion leaves it out.
    return tokenizer
