"""llama.cpp's model and context. Its C API changes often, and these classes follow it."""

import ctypes
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tokenwire_backends.errors import EngineDead, JobFailed, LoadError
from tokenwire_backends.llama_cpp import batch, devices
from tokenwire_backends.llama_cpp.huge_pages import HugePages
from tokenwire_backends.llama_cpp.lazy_pages import lazy_pages
from tokenwire_backends.llama_cpp.library import api, bind, forget_errors, take_error
from tokenwire_backends.loading.gguf.vocabulary import end_ids
from tokenwire_backends.pooling import Vectors
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.runtime.sampler import Logits

VERSION: str = api.__version__
MAX_SEQUENCES: int = api.llama_max_parallel_sequences()
_ADD_SPACE_KEY = "tokenizer.ggml.add_space_prefix"
# A failed load gets the hint of the first of these words that llama.cpp's reason contains.
_LOAD_HINTS = {
    "unknown": f"the llama.cpp in llama-cpp-python {VERSION} may be older than this model",
    "main_gpu": "check --engine-arg",
    "allocate": "lower --gpu-layers, or keep experts on the CPU with --engine-arg n_cpu_moe",
    "": "download or convert it again",
}

_remove = bind("llama_memory_seq_rm")
_copy = bind("llama_memory_seq_cp")
_oldest_position = bind("llama_memory_seq_pos_min")
_cpu_buffer_type = bind("ggml_backend_cpu_buffer_type", ctypes.c_void_p)


class _TensorOverride(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def _fill(parameters: Any, values: Mapping[str, Any]) -> Any:
    for name, value in values.items():
        setattr(parameters, name, value)
    return parameters


class Model:
    """The weights and the vocabulary of a GGUF file."""

    def __init__(
        self,
        path: Path,
        *,
        huge_pages: bool = False,
        cpu_tensors: str = "",
        adds_spaces: bool = False,
        short_rope_of: str = "",
        **parameters: Any,
    ) -> None:
        """Load a file. The tensors that match the pattern `cpu_tensors` stay off the GPU.

        With `adds_spaces`, llama.cpp puts a space before each text if the vocabulary expects one.
        Given the file's architecture as `short_rope_of`, it never takes LongRoPE's long factors.
        """
        self._adds_spaces = adds_spaces
        forget_errors()
        filled = _fill(api.llama_model_default_params(), parameters)
        if huge_pages:
            pages = HugePages()

            def on_progress(*_: object) -> bool:
                pages.advise()
                return True

            filled.load_mode = api.LLAMA_LOAD_MODE_NONE  # Read the file; do not map it.
            filled.progress_callback = api.llama_progress_callback(on_progress)
        if cpu_tensors:
            # An entry with no pattern ends the list.
            placements = (_TensorOverride * 2)(
                _TensorOverride(cpu_tensors.encode(), _cpu_buffer_type())
            )
            filled.tensor_buft_overrides = ctypes.addressof(placements)
        # An entry with an empty key ends the list.
        overrides = filled.kv_overrides = (api.llama_model_kv_override * 3)()
        unused = iter(overrides)
        if not adds_spaces:  # `GgufTokenizer` adds this space itself.
            entry = next(unused)
            entry.key, entry.tag = _ADD_SPACE_KEY.encode(), api.LLAMA_KV_OVERRIDE_TYPE_BOOL
        if short_rope_of:
            entry = next(unused)
            entry.key = f"{short_rope_of}.rope.scaling.original_context_length".encode()
            entry.tag, entry.value.val_i64 = api.LLAMA_KV_OVERRIDE_TYPE_INT, 2**31 - 1
        self.pointer = api.llama_model_load_from_file(bytes(path), filled)
        if not self.pointer:
            reason = take_error()
            hint = next(hint for word, hint in _LOAD_HINTS.items() if word in reason)
            raise LoadError(f"llama.cpp cannot load {path.name} ({reason}); {hint}")
        # The model is freed with its last user, since a thread may still be tokenizing when the
        # engine closes.
        weakref.finalize(self, api.llama_model_free, self.pointer).atexit = False
        self._vocabulary = api.llama_model_get_vocab(self.pointer)
        self.vocab_size: int = api.llama_vocab_n_tokens(self._vocabulary)
        self.architecture = self.metadata("general.architecture") or ""

    def metadata(self, key: str) -> str | None:
        buffer = ctypes.create_string_buffer(256)
        size = api.llama_model_meta_val_str(self.pointer, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace") if size >= 0 else None

    @property
    def is_decoder_only(self) -> bool:
        return (
            api.llama_model_has_decoder(self.pointer)
            and not api.llama_model_has_encoder(self.pointer)
            and not api.llama_model_is_diffusion(self.pointer)
            and self.metadata(f"{self.architecture}.attention.causal") != "false"
        )

    @property
    def has_recurrent_state(self) -> bool:
        pointer = self.pointer
        return bool(api.llama_model_is_recurrent(pointer) or api.llama_model_is_hybrid(pointer))

    @property
    def attends(self) -> bool:
        return not api.llama_model_is_recurrent(self.pointer)

    @property
    def window(self) -> int:
        return int(api.llama_model_n_ctx_train(self.pointer))

    @property
    def sliding_window(self) -> int:
        return int(api.llama_model_n_swa(self.pointer))

    @property
    def input_width(self) -> int:
        return int(api.llama_model_n_embd_inp(self.pointer))

    @property
    def output_width(self) -> int:
        return int(api.llama_model_n_embd_out(self.pointer))

    @property
    def labels(self) -> int:
        return int(api.llama_model_n_cls_out(self.pointer))

    @property
    def is_float32(self) -> bool:
        return self.metadata("general.file_type") == str(api.LLAMA_FTYPE_ALL_F32)

    def load_lora(self, path: Path) -> int:
        """Load a LoRA and return its handle, which lives as long as the model."""
        forget_errors()
        handle = bind("llama_adapter_lora_init")(self.pointer, bytes(path))
        if not handle:
            hint = "give a LoRA for this model, converted to GGUF"
            raise LoadError(f"cannot load the adapter {path} ({take_error()}); {hint}")
        return int(ctypes.cast(handle, ctypes.c_void_p).value or 0)

    def pieces(self) -> list[bytes]:
        buffer = ctypes.create_string_buffer(2**16)
        to_piece = bind("llama_token_to_piece")
        sizes = (
            to_piece(self._vocabulary, token, buffer, len(buffer), 0, True)
            for token in range(self.vocab_size)
        )
        return [ctypes.string_at(buffer, max(size, 0)) for size in sizes]

    def control_ids(self) -> frozenset[int]:
        return self._ids_with(api.LLAMA_TOKEN_ATTR_CONTROL | api.LLAMA_TOKEN_ATTR_UNKNOWN)

    def user_defined_ids(self) -> frozenset[int]:
        return self._ids_with(api.LLAMA_TOKEN_ATTR_USER_DEFINED)

    def _ids_with(self, wanted: int) -> frozenset[int]:
        attributes, tokens = bind("llama_vocab_get_attr"), range(self.vocab_size)
        return frozenset(token for token in tokens if attributes(self._vocabulary, token) & wanted)

    def end_ids(self) -> frozenset[int]:
        is_end, tokens = bind("llama_vocab_is_eog"), range(self.vocab_size)
        return end_ids(self, frozenset(t for t in tokens if is_end(self._vocabulary, t)))

    def token_id(self, role: str) -> int | None:
        token: int = getattr(api, f"llama_vocab_{role}")(self._vocabulary)
        return token if 0 <= token < self.vocab_size else None

    @property
    def adds_bos(self) -> bool:
        return bool(api.llama_vocab_get_add_bos(self._vocabulary))

    @property
    def expects_leading_space(self) -> bool:
        sentencepiece = api.llama_vocab_type(self._vocabulary) == api.LLAMA_VOCAB_TYPE_SPM
        expects = sentencepiece and self.metadata(_ADD_SPACE_KEY) != "false"
        return bool(expects and not self._adds_spaces)

    def pair_frame(self) -> list[tuple[int, ...]]:
        """Return the tokens before, between and after a pair, as llama-server lays them out."""

        def added(role: str, token: int | None) -> tuple[int, ...]:
            wanted = getattr(api, f"llama_vocab_get_add_{role}")(self._vocabulary)
            return (token,) if wanted and token is not None else ()

        bos, eos, sep = map(self.token_id, ("bos", "eos", "sep"))
        end = added("eos", sep if eos is None else eos)
        return [added("bos", bos), end + added("sep", sep), end]

    def tokenize(self, text: str, *, parse_special: bool, add_special: bool = False) -> list[int]:
        data = text.encode()
        capacity = len(data) + 16
        while True:
            tokens = (ctypes.c_int32 * capacity)()
            count = api.llama_tokenize(
                self._vocabulary, data, len(data), tokens, capacity, add_special, parse_special
            )
            if count >= 0:
                return list(tokens[:count])
            capacity = -count


class Context:
    """A KV cache and the means to run batches against it. One thread may use it at a time."""

    def __init__(self, model: Model, **parameters: Any) -> None:
        forget_errors()
        filled = _fill(api.llama_context_default_params(), parameters)
        with lazy_pages():
            self._pointer = api.llama_init_from_model(model.pointer, filled)
        if not self._pointer:
            hint = "lower --cache-tokens or --gpu-layers, or check --engine-arg"
            raise LoadError(f"llama.cpp cannot make its context ({take_error()}); {hint}")
        self._memory = api.llama_get_memory(self._pointer)
        self._batch = api.llama_batch_ext_init(self._pointer)
        self._model = model
        self.cache_tokens: int = api.llama_n_ctx(self._pointer)
        self.ubatch_tokens: int = api.llama_n_ubatch(self._pointer)

    def memory_use(self) -> devices.MemoryUse:
        return devices.memory_use(self._pointer)

    def process(self, segments: Sequence[Segment]) -> Logits:
        self._run(segments)
        if not (rows := sum(segment.logit_rows for segment in segments)):
            return np.empty((0, self._model.vocab_size), np.float32)
        # On a GPU this is where the wait for the result happens, so the GIL must be free.
        values = ctypes.addressof(api.llama_get_logits(self._pointer).contents)
        buffer = (ctypes.c_float * (rows * self._model.vocab_size)).from_address(values)
        return np.frombuffer(memoryview(buffer), np.float32).reshape(rows, -1)

    def process_bidirectionally(self, segment: Segment) -> None:
        """Let each token attend to the whole segment, which must fit in `ubatch_tokens`."""
        api.llama_set_causal_attn(self._pointer, False)
        try:
            self._run([segment])
        finally:
            api.llama_set_causal_attn(self._pointer, True)

    def pool(self, inputs: Sequence[Sequence[int]], width: int) -> Vectors:
        """Return the pooled output of each input, on a context that was made for embeddings."""
        if self._memory:
            api.llama_memory_clear(self._memory, False)
        self._run([Segment(slot, 0, ids, len(ids)) for slot, ids in enumerate(inputs)])
        rows = (api.llama_get_embeddings_seq(self._pointer, slot) for slot in range(len(inputs)))
        return np.stack(
            [np.frombuffer(ctypes.string_at(row, 4 * width), np.float32) for row in rows]
        )

    def _run(self, segments: Sequence[Segment]) -> None:
        batch.fill(self._batch, segments)
        status = api.llama_process(self._pointer, api.LLAMA_PROCESS_TYPE_DECODE, self._batch)
        if status:
            kind = EngineDead if status < -1 else JobFailed
            raise kind(f"llama_process returned {status}: {take_error()}")

    def set_threads(self, for_one_token: int, for_batches: int) -> None:
        api.llama_set_n_threads(self._pointer, for_one_token, for_batches)

    def use_lora(self, handle: int | None) -> None:
        """Apply a LoRA, or none, to the whole context until the next call."""
        handles = (api.llama_adapter_lora_p_ctypes * 1)(
            ctypes.cast(handle or 0, api.llama_adapter_lora_p_ctypes)
        )
        api.llama_set_adapters_lora(self._pointer, handles, int(bool(handle)), ctypes.c_float(1))

    def share(self, source: int, target: int, length: int | None) -> None:
        """Let `target` refer to the first `length` positions of `source`, or to all of it."""
        _copy(self._memory, source, target, -1, -1 if length is None else length)

    def duplicate(self, source: int, target: int, *, windows_only: bool) -> None:
        """Give `target` a copy of its own. `windows_only` skips the full-attention layers."""
        flags = api.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if windows_only else 0
        size = api.llama_state_seq_get_size_ext(self._pointer, source, flags)
        state = np.empty(size, np.uint8).ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        if not (
            api.llama_state_seq_get_data_ext(self._pointer, state, size, source, flags)
            and api.llama_state_seq_set_data_ext(self._pointer, state, size, target, flags)
        ):
            raise JobFailed(f"llama.cpp cannot copy a sequence: {take_error()}")

    def oldest_position(self, slot: int) -> int:
        return int(_oldest_position(self._memory, slot))

    def remove_from(self, slot: int, position: int) -> bool:
        return bool(_remove(self._memory, slot, position, -1))

    def close(self) -> None:
        api.llama_batch_ext_free(self._batch)
        api.llama_free(self._pointer)
