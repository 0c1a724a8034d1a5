"""Every call into llama.cpp. Its C API changes often, and this is the one file that follows it."""

import ctypes
import logging
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from tokenwire_backends.errors import EngineDead, JobFailed, LoadError
from tokenwire_backends.llama_cpp.huge_pages import HugePages
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.runtime.sampler import Logits

log = logging.getLogger(__name__)

# The package annotates its ctypes functions too loosely to check calls against.
_api: Any = llama_cpp
# Calls through this handle keep the GIL. Releasing it for a microsecond's work, several times a
# token, would let the event loop take it while the engine stands idle.
_api_with_gil = ctypes.PyDLL(_api.llama_cpp._lib._name)

VERSION: str = _api.__version__
MAX_SEQUENCES = 256
_LOG_ERROR = 4
_GPU_DEVICE_TYPES = (1, 2)  # These are the types of discrete and integrated GPUs.
_ALL_F32 = 0
_ADD_SPACE_KEY = "tokenizer.ggml.add_space_prefix"


def _bind(name: str, result: Any = None, *arguments: Any) -> Any:
    """Return a function that keeps the GIL, with the package's own signature if it has one."""
    function, declared = getattr(_api_with_gil, name), getattr(_api, name, None)
    function.restype = declared.restype if declared else result
    function.argtypes = declared.argtypes if declared else arguments
    return function


_clear = _bind("llama_batch_ext_clear")
_add_token = _bind("llama_batch_ext_add_token")
_set_position = _bind("llama_batch_ext_set_pos")
_want_logits = _bind("llama_batch_ext_set_output_logits")
_remove = _bind("llama_memory_seq_rm")
_copy = _bind("llama_memory_seq_cp")
_oldest_position = _bind("llama_memory_seq_pos_min")
_size_pointer = ctypes.POINTER(ctypes.c_size_t)
_device_count = _bind("ggml_backend_dev_count", ctypes.c_size_t)
_device_at = _bind("ggml_backend_dev_get", ctypes.c_void_p, ctypes.c_size_t)
_device_type = _bind("ggml_backend_dev_type", ctypes.c_int, ctypes.c_void_p)
_device_name = _bind("ggml_backend_dev_name", ctypes.c_char_p, ctypes.c_void_p)
_device_memory = _bind("ggml_backend_dev_memory", None, ctypes.c_void_p, *[_size_pointer] * 2)

# A failed call returns only a null pointer or a code; the cause is in the log.
_recent_errors: deque[str] = deque(maxlen=16)


def _on_log(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace").strip()
    if level == _LOG_ERROR:
        _recent_errors.append(line)
    log.debug("%s", line)


_log_callback = _api.llama_log_callback(_on_log)
_api.llama_log_set(_log_callback, None)
_api.llama_backend_init()


def _take_error() -> str:
    """Return the first error logged since the last call. Later errors only pass it on."""
    cause = _recent_errors[0] if _recent_errors else "no reason given"
    _recent_errors.clear()
    return cause.rpartition("error loading model: ")[2].splitlines()[0]


@dataclass(frozen=True)
class Gpu:
    name: str
    free_bytes: int


def gpus() -> list[Gpu]:
    found = []
    for device in map(_device_at, range(_device_count())):
        if _device_type(device) in _GPU_DEVICE_TYPES:
            free, total = ctypes.c_size_t(), ctypes.c_size_t()
            _device_memory(device, free, total)
            found.append(Gpu(_device_name(device).decode().lower(), free.value))
    return found


def split_arguments(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Sort engine arguments into fields of `llama_model_params` and of `llama_context_params`."""
    scalars = (ctypes.c_bool, ctypes.c_int32, ctypes.c_uint32, ctypes.c_float)
    model, context = (
        {name: arguments[name] for name, kind in fields if name in arguments and kind in scalars}
        for fields in (_api.llama_model_params._fields_, _api.llama_context_params._fields_)
    )
    if unknown := arguments.keys() - model.keys() - context.keys():
        hint = "use a number or flag of llama_model_params or llama_context_params"
        raise LoadError(f"--engine-arg {min(unknown)} is not known to llama.cpp; {hint}")
    return model, context


def _fill(parameters: Any, values: Mapping[str, Any]) -> Any:
    for name, value in values.items():
        kind = type(getattr(parameters, name))
        if not isinstance(value, (int, float) if kind is float else int):
            raise LoadError(f"--engine-arg {name} must be of type {kind.__name__}, not {value!r}")
        setattr(parameters, name, value)
    return parameters


class Model:
    """The weights and the vocabulary of a GGUF file."""

    def __init__(self, path: Path, *, huge_pages: bool = False, **parameters: Any) -> None:
        _recent_errors.clear()
        filled = _fill(_api.llama_model_default_params(), parameters)
        if huge_pages:
            pages = HugePages()

            def on_progress(*_: object) -> bool:
                pages.advise()
                return True

            filled.load_mode = _api.LLAMA_LOAD_MODE_NONE  # Read the file; do not map it.
            filled.progress_callback = _api.llama_progress_callback(on_progress)
        # `GgufTokenizer` adds this space itself. An entry with an empty key ends the list.
        overrides = filled.kv_overrides = (_api.llama_model_kv_override * 2)()
        overrides[0].key = _ADD_SPACE_KEY.encode()
        overrides[0].tag = _api.LLAMA_KV_OVERRIDE_TYPE_BOOL
        self.pointer = _api.llama_model_load_from_file(bytes(path), filled)
        if not self.pointer:
            hint = "download or convert it again"
            raise LoadError(f"llama.cpp cannot load {path.name} ({_take_error()}); {hint}")
        # The model is freed with its last user, since a thread may still be tokenizing when the
        # engine closes.
        weakref.finalize(self, _api.llama_model_free, self.pointer).atexit = False
        self._vocabulary = _api.llama_model_get_vocab(self.pointer)
        self.vocab_size: int = _api.llama_vocab_n_tokens(self._vocabulary)
        self.architecture = self.metadata("general.architecture") or ""

    def metadata(self, key: str) -> str | None:
        buffer = ctypes.create_string_buffer(256)
        size = _api.llama_model_meta_val_str(self.pointer, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace") if size >= 0 else None

    @property
    def is_decoder_only(self) -> bool:
        return (
            _api.llama_model_has_decoder(self.pointer)
            and not _api.llama_model_has_encoder(self.pointer)
            and not _api.llama_model_is_diffusion(self.pointer)
            and self.metadata(f"{self.architecture}.attention.causal") != "false"
        )

    @property
    def has_recurrent_state(self) -> bool:
        pointer = self.pointer
        return bool(_api.llama_model_is_recurrent(pointer) or _api.llama_model_is_hybrid(pointer))

    @property
    def window(self) -> int:
        return int(_api.llama_model_n_ctx_train(self.pointer))

    @property
    def sliding_window(self) -> int:
        return int(_api.llama_model_n_swa(self.pointer))

    @property
    def cache_values_per_token(self) -> int:
        """Return how many values the KV cache holds per token (at most, for a hybrid model)."""
        if _api.llama_model_is_recurrent(self.pointer):
            return 0
        heads = _api.llama_model_n_head(self.pointer) or 1
        head_size = _api.llama_model_n_embd(self.pointer) // heads
        key, value = (
            int(self.metadata(f"{self.architecture}.attention.{part}_length") or head_size)
            for part in ("key", "value")
        )
        kv_heads = _api.llama_model_n_head_kv(self.pointer) or heads
        return int(_api.llama_model_n_layer(self.pointer) * kv_heads * (key + value))

    @property
    def is_float32(self) -> bool:
        return self.metadata("general.file_type") == str(_ALL_F32)

    @property
    def quantization(self) -> str:
        name: str = _api.llama_ftype_name(_api.llama_model_ftype(self.pointer)).decode()
        name = name.removeprefix("(guessed) ").removeprefix("all ")
        return name.replace(" - Small", "_S").replace(" - Medium", "_M").replace(" - Large", "_L")

    def chat_template(self, name: bytes | None = None) -> str | None:
        source: bytes | None = _api.llama_model_chat_template(self.pointer, name)
        return source.decode(errors="replace") if source else None

    def load_lora(self, path: Path) -> int:
        """Load a LoRA and return its handle, which lives as long as the model."""
        _recent_errors.clear()
        handle = _bind("llama_adapter_lora_init")(self.pointer, bytes(path))
        if not handle:
            hint = "give a LoRA for this model, converted to GGUF"
            raise LoadError(f"cannot load the adapter {path} ({_take_error()}); {hint}")
        return int(ctypes.cast(handle, ctypes.c_void_p).value or 0)

    def pieces(self) -> list[bytes]:
        buffer = ctypes.create_string_buffer(2**16)
        to_piece = _bind("llama_token_to_piece")
        sizes = (
            to_piece(self._vocabulary, token, buffer, len(buffer), 0, True)
            for token in range(self.vocab_size)
        )
        return [ctypes.string_at(buffer, max(size, 0)) for size in sizes]

    def special_ids(self) -> frozenset[int]:
        special = _api.LLAMA_TOKEN_ATTR_CONTROL | _api.LLAMA_TOKEN_ATTR_UNKNOWN
        attributes, tokens = _bind("llama_vocab_get_attr"), range(self.vocab_size)
        return frozenset(token for token in tokens if attributes(self._vocabulary, token) & special)

    def end_ids(self) -> frozenset[int]:
        is_end, tokens = _bind("llama_vocab_is_eog"), range(self.vocab_size)
        ends = frozenset(token for token in tokens if is_end(self._vocabulary, token))
        # llama.cpp also counts these markers of code infilling, which end no turn.
        return ends - {self.token_id(f"fim_{role}") for role in ("pad", "rep", "sep")}

    def token_id(self, role: str) -> int | None:
        """Return the id of the token with a role such as `bos`, `eos` or `pad`, if any."""
        token: int = getattr(_api, f"llama_vocab_{role}")(self._vocabulary)
        return token if 0 <= token < self.vocab_size else None

    @property
    def adds_bos(self) -> bool:
        return bool(_api.llama_vocab_get_add_bos(self._vocabulary))

    @property
    def expects_leading_space(self) -> bool:
        sentencepiece = _api.llama_vocab_type(self._vocabulary) == _api.LLAMA_VOCAB_TYPE_SPM
        return bool(sentencepiece and self.metadata(_ADD_SPACE_KEY) != "false")

    def tokenize(self, text: str, *, parse_special: bool) -> list[int]:
        """Encode `text` without adding a BOS or a leading space."""
        data = text.encode()
        capacity = len(data) + 16
        while True:
            tokens = (ctypes.c_int32 * capacity)()
            count = _api.llama_tokenize(
                self._vocabulary, data, len(data), tokens, capacity, False, parse_special
            )
            if count >= 0:
                return list(tokens[:count])
            capacity = -count


class Context:
    """A KV cache and the means to run batches against it. One thread may use it at a time."""

    def __init__(self, model: Model, **parameters: Any) -> None:
        _recent_errors.clear()
        filled = _fill(_api.llama_context_default_params(), parameters)
        self._pointer = _api.llama_init_from_model(model.pointer, filled)
        if not self._pointer:
            hint = "lower --cache-tokens or --gpu-layers, or check --engine-arg"
            raise LoadError(f"llama.cpp cannot make its context ({_take_error()}); {hint}")
        self._memory = _api.llama_get_memory(self._pointer)
        self._batch = _api.llama_batch_ext_init(self._pointer)
        self._model = model

    def process(self, segments: Sequence[Segment]) -> Logits:
        batch, position, rows = self._batch, ctypes.c_int32(), 0
        _clear(batch)
        for segment in segments:
            first_wanted = len(segment.token_ids) - segment.logit_rows
            for offset, token in enumerate(segment.token_ids):
                index = _add_token(batch, segment.slot, token)
                if index < 0:
                    raise ValueError(f"llama.cpp refused a token for the batch (code {index})")
                position.value = segment.start + offset
                _set_position(batch, index, position)
                if offset >= first_wanted:
                    _want_logits(batch, index, True)
            rows += segment.logit_rows
        status = _api.llama_process(self._pointer, _api.LLAMA_PROCESS_TYPE_DECODE, batch)
        if status:
            kind = EngineDead if status < -1 else JobFailed
            raise kind(f"llama_process returned {status}: {_take_error()}")
        if not rows:
            return np.empty((0, self._model.vocab_size), np.float32)
        # On a GPU this is where the wait for the result happens, so the GIL must be free.
        values = ctypes.addressof(_api.llama_get_logits(self._pointer).contents)
        buffer = (ctypes.c_float * (rows * self._model.vocab_size)).from_address(values)
        return np.frombuffer(memoryview(buffer), np.float32).reshape(rows, -1)

    def set_threads(self, for_one_token: int, for_batches: int) -> None:
        _api.llama_set_n_threads(self._pointer, for_one_token, for_batches)

    def use_lora(self, handle: int | None) -> None:
        """Apply a LoRA, or none, to the whole context until the next call."""
        handles = (_api.llama_adapter_lora_p_ctypes * 1)(
            ctypes.cast(handle or 0, _api.llama_adapter_lora_p_ctypes)
        )
        _api.llama_set_adapters_lora(self._pointer, handles, int(bool(handle)), ctypes.c_float(1))

    def copy(self, source: int, target: int, length: int) -> None:
        _copy(self._memory, source, target, 0, length)

    def oldest_position(self, slot: int) -> int:
        return int(_oldest_position(self._memory, slot))

    def remove_from(self, slot: int, position: int) -> bool:
        return bool(_remove(self._memory, slot, position, -1))

    def close(self) -> None:
        _api.llama_batch_ext_free(self._batch)
        _api.llama_free(self._pointer)
