"""An architecture's own keys in a GGUF header, read so that none is passed over unnoticed."""

from typing import Any

import numpy as np

from tokenwire_backends.loading.gguf.file import GgufFile

_REQUIRED: Any = object()
# Converters write these keys. Where a served architecture does not read one, nor does llama.cpp.
_IDLE = (
    *("vocab_size", "tensor_data_layout", "feed_forward_length", "ssm.", "rope.scaling.yarn_"),
    *("expert_used_count", "expert_group_used_count", "expert_gating_func"),
    *("expert_feed_forward_length", "expert_shared_feed_forward_length"),
    *("attention.layer_norm_epsilon", "attention.sliding_window", "attention.rope_pattern"),
    *("rope.scaling.finetuned", "rope.scaling.original_context_length", "rope.freq_base_swa"),
)


class Header:
    """Whatever cannot be served raises `NotImplementedError`, with a clause that says why."""

    def __init__(self, file: GgufFile) -> None:
        self.tensors, self._file, self._read = file.tensors, file, set[str]()

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        """Return a value, in which an array is a list."""
        self._read.add(key)
        if (value := self._file.setting(key, default)) is _REQUIRED:
            raise NotImplementedError(f"it lacks the key {self._file.architecture}.{key}")
        return value.tolist() if isinstance(value, np.ndarray) else value

    def per_layer(self, key: str, default: Any = _REQUIRED) -> list[Any]:
        """Return a value for each block, whether the file has an array or one for all."""
        value, count = self.get(key, default), self.get("block_count")
        values = value if isinstance(value, list) else [value] * count
        self.require(key, len(values) == count)
        return values

    def uniform(self, key: str, default: Any = _REQUIRED) -> Any:
        """Return the value that all blocks share, apart from those for which it is zero."""
        values = set(filter(None, self.per_layer(key, default)))
        self.require(key, len(values) <= 1)
        return max(values, default=0)

    def expect(self, key: str, *served: Any) -> None:
        """Refuse a key that is present with any other value."""
        self.require(key, self.get(key, served[0]) in served)

    def require(self, key: str, is_served: bool) -> None:
        if not is_served:
            name, value = f"{self._file.architecture}.{key}", self.get(key, "absent")
            raise NotImplementedError(f"its {name} is {value}, which is not supported")

    def refuse_unread(self) -> None:
        prefix = f"{self._file.architecture}."
        for name in self._file.metadata:
            key = name.removeprefix(prefix)
            is_unread = key != name and key not in self._read and not key.startswith(_IDLE)
            # Prism's keys say that the weights of any architecture are stored rotated.
            if is_unread or name.startswith("prism."):
                raise NotImplementedError(f"it has the key {name}, which is not known")
