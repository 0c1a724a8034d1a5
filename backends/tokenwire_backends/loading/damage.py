"""Name the file that is at fault, which the libraries' own errors seldom do."""

import codecs
import json
from pathlib import Path

from tokenwire_backends.errors import LoadError, first_line

_LFS_POINTER = b"version https://git-lfs."
_TEMPLATE_FILES = ["chat_template.*", "additional_chat_templates/[!.]*.jinja"]
_FILES_BY_PART = {
    "configuration": ["config.json", "generation_config.json", "params.json"],
    "tokenizer": [
        *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
        *("added_tokens.json", "vocab.json", "merges.txt", "tekken.json", "[!.]*.model"),
        *_TEMPLATE_FILES,
    ],
    "chat template": _TEMPLATE_FILES,
    "image processor": ["*processor_config.json"],
    "pooling configuration": ["modules.json", "*sentence*.json", "[0-9]*/config.json"],
}


def check_weights(model: str, files: list[Path]) -> None:
    """Refuse pointers and cut files, before an engine spends minutes on the rest."""
    from safetensors import SafetensorError, safe_open

    for path in files:
        try:
            refuse_lfs_pointer(model, path)
            if path.suffix == ".safetensors":
                with safe_open(path, "numpy"):
                    pass
        except (SafetensorError, OSError) as error:
            cause = f"{path.name}: {first_line(error)}"
            hint = "download or save that file again"
            raise LoadError(f"cannot load the weights of {model} ({cause}); {hint}") from error


def blame_a_file(model: str, part: str, folder: Path) -> None:
    """Raise an error that names a damaged file of the part that failed to load, if there is one."""
    files = (path for pattern in _FILES_BY_PART[part] for path in sorted(folder.glob(pattern)))
    for path in filter(Path.is_file, files):
        refuse_lfs_pointer(model, path)
        if path.suffix != ".model" and (fault := _fault_in_text(path)):
            cause, hint = fault
            raise LoadError(f"cannot load the {part} of {model} ({path.name} {cause}); {hint}")


def refuse_lfs_pointer(model: str, path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            hint = "run `git lfs pull` in its folder"
            raise LoadError(f"{path.name} of {model} is only a Git LFS pointer; {hint}")


def _fault_in_text(path: Path) -> tuple[str, str] | None:
    """Return the cause and a hint if transformers cannot read the file."""
    content = path.read_bytes()
    if content.startswith(codecs.BOM_UTF8) and not path.name.startswith("chat_template"):
        return "starts with a byte order mark", "save it as UTF-8 without one"
    try:
        text = content.decode("utf-8-sig")
        if path.suffix == ".json":
            json.loads(text)
    except UnicodeDecodeError:
        return "is not UTF-8", "save it as UTF-8"
    except ValueError as error:
        return f"is not JSON: {error}", "correct it, or download it again"
    return None
