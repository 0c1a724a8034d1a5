"""Choose among GGUF files by their names, which follow llama.cpp's conventions."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from tokenwire_backends.errors import LoadError

_PART = re.compile(r"-\d{5}-of-(\d{5})(\.gguf)$", re.IGNORECASE)
# These are projectors for images, draft heads and importance matrices. A model that was quantized
# with such a matrix may say so too, but it also names its quantization.
_COMPANION = re.compile(r"mmproj|^(mtp|dflash|eagle3|dspark)-|^(?!.*q\d).*imatrix", re.IGNORECASE)
_DEFAULT_TAGS = ("", "latest")


def has_gguf_suffix(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def gguf_parts(path: Path) -> list[Path]:
    """Return all the files of a model, which may be split into several."""
    if not (split := _PART.search(path.name)):
        return [path]
    stem, (total, suffix) = path.name[: split.start()], split.groups()
    return [path.with_name(f"{stem}-{n:05}-of-{total}{suffix}") for n in range(1, int(total) + 1)]


def gguf_models(files: Iterable[Path]) -> list[Path]:
    """Return the first part of each model among `files`."""
    models = (path for path in filter(has_gguf_suffix, files) if not _COMPANION.search(path.name))
    return sorted({gguf_parts(path)[0] for path in models})


def choose_gguf(name: str, models: list[Path], tag: str) -> Path:
    """Return the one model that `tag` picks, or raise an error that lists the choices."""
    labels = dict(zip(models, _labels(models), strict=True))
    wanted = tag.lower().removesuffix(".gguf")
    # The tag must be a whole word: F16 is not BF16, and Q2_K is not Q2_K_L.
    word = re.compile(rf"(^|[-._/]){re.escape(wanted)}[-./]", re.IGNORECASE)
    exact = [path for path in models if wanted in (labels[path].lower(), _stem(path).lower())]
    near = [path for path in models if wanted in _DEFAULT_TAGS or word.search(str(path))]
    matches = exact or near
    if len(matches) == 1:
        return matches[0]
    choices = ", ".join(labels[path] for path in matches or models)
    what = f"names {len(matches)} GGUF models" if matches else "matches no GGUF file"
    raise LoadError(f"{name} {what}; end the name with a colon and one of {choices}")


def _labels(models: list[Path]) -> list[str]:
    """Return each model's name without the words that all of them start with."""
    stems = list(map(_stem, models))
    if len({stem.lower() for stem in stems}) < len(stems):
        stems = [str(path.parent / stem) for path, stem in zip(models, stems, strict=True)]
    shared = os.path.commonprefix(stems)  # noqa: RUF071
    start = max(map(shared.rfind, "-./")) + 1
    return [stem[start:] for stem in stems]


def _stem(path: Path) -> str:
    return Path(_PART.sub(".gguf", path.name)).stem
