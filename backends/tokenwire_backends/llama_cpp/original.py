"""The model that the GGUF file of an embedding model or a reranker was converted from.

The converter keeps the weights and the kind of pooling. It drops the longest input, the prompts,
any dense layers, the normalizing and a score's activation, and leaves no trace that they existed.
"""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import tokenizers

from tokenwire_backends.errors import LoadError, first_line
from tokenwire_backends.llama_cpp.bindings import Model
from tokenwire_backends.llama_cpp.header import Header
from tokenwire_backends.loading.names import locate
from tokenwire_backends.loading.pooling_files import PoolingFiles, read_pooling
from tokenwire_backends.loading.sources import Source, model_folder, read_json
from tokenwire_backends.options import LoadOptions

_SIZES = {"hidden_size": "embedding_length", "num_hidden_layers": "block_count"}


@dataclass(frozen=True)
class Original:
    folder: Path
    files: PoolingFiles
    tokenizer: tokenizers.Tokenizer

    @property
    def paths(self) -> tuple[Path, ...]:
        """Return the files that change the outputs."""
        return self.folder / "config.json", self.folder / "tokenizer.json", *self.files.paths

    def check_conversion(self, name: str, model: Model, header: Header) -> None:
        """Raise unless the file `name` is of this model, and holds all of its layers."""
        if difference := self._difference(model):
            what = f"{name} was not converted from {self.files.name}, whose {difference} differs"
            raise LoadError(f"{what}; give the right model to --original")
        # llama.cpp's dense layers have no activation, and its converter writes no bias for them.
        for index, layer in enumerate(dense := self.files.modules.dense):
            is_held = index < header.dense_layers and dense[-1].out_features == model.output_width
            if not is_held or layer.bias or layer.activation != "Identity":
                what = f"{name} lacks the Dense layer {layer.weights.parent.name} of its original"
                raise LoadError(f"{what}; serve {self.files.name} with --backend transformers")

    def _difference(self, model: Model) -> str:
        config, pieces = read_json(self.folder / "config.json"), model.pieces()
        for key, own_key in _SIZES.items():
            own = model.metadata(f"{model.architecture}.{own_key}")
            if key in config and str(config[key]) != own:
                return key
        # Every kind of vocabulary spells a token of plain letters alike, but for a leading space.
        for text, token in self.tokenizer.get_vocab().items():
            piece = pieces[token] if token < len(pieces) else b""
            if text.isascii() and text.isalpha() and piece.strip() != text.encode():
                return "vocabulary"
        return ""


def find_original(options: LoadOptions, file: Path) -> Original | None:
    """Return the model that `--original` names, or else the one in whose folder `file` lies."""
    if options.original:
        name, source = options.original, model_folder(options.original, None)
    elif (file.parent / "config.json").exists() and not locate(options.model, None).repo:
        name, source = str(file.parent), Source(file.parent)
    else:
        return None
    if not (source.path / "tokenizer.json").exists():
        if not options.original:
            return None
        raise LoadError(f"{name} has no tokenizer.json; save its tokenizer again with transformers")
    try:
        tokenizer = _read_tokenizer(source.path)
        files = read_pooling(name, source, _read_config(source.path), tokenizer)
    except LoadError:
        raise
    except Exception as error:
        what = f"cannot read the files of {name} ({first_line(error)})"
        raise LoadError(f"{what}; check that they are whole") from error
    if not files and options.original:
        hint = "name a reranker, or a model with the modules.json of sentence-transformers"
        raise LoadError(f"--original {name} neither embeds nor reranks; {hint}")
    return Original(source.path, files, tokenizer.backend_tokenizer) if files else None


def _read_config(folder: Path) -> Any:
    """Return what `read_pooling` needs of a configuration, since transformers may be absent."""
    config = read_json(folder / "config.json")
    labels = len(config["id2label"]) if "id2label" in config else 2
    return SimpleNamespace(**{"architectures": None, "num_labels": labels, **config})


def _read_tokenizer(folder: Path) -> Any:
    """Return what `read_pooling` needs of a tokenizer."""
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    side = (backend.truncation or {}).get("direction", "right")
    backend.no_truncation()
    backend.no_padding()
    config = read_json(folder / "special_tokens_map.json")
    config |= read_json(folder / "tokenizer_config.json")
    named = {key: value for key, value in config.items() if key.endswith("_token")}
    texts = {
        key: each["content"] if isinstance(each, dict) else each for key, each in named.items()
    }
    return SimpleNamespace(
        backend_tokenizer=backend,
        model_input_names=(),  # llama.cpp takes no token types.
        model_max_length=config.get("model_max_length"),
        truncation_side=config.get("truncation_side", side),
        special_tokens_map={key: text for key, text in texts.items() if isinstance(text, str)},
    )
