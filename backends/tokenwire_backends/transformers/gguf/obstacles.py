"""What keeps a GGUF model off our kernels, as far as its options and its header can tell."""

from tokenwire_backends.errors import NeedsLlamaCpp
from tokenwire_backends.loading import host
from tokenwire_backends.loading.gguf import tokenizer
from tokenwire_backends.loading.gguf.file import TENSOR_TYPES, GgufFile
from tokenwire_backends.options import LoadOptions, flag_name, given_options
from tokenwire_backends.transformers.cpu.compiler.isa import ISA
from tokenwire_backends.transformers.gguf.architectures import ARCHITECTURES

_OPTIONS = {
    *("revision", "context_length", "cache_tokens", "max_concurrent", "threads"),
    *("no_prefix_cache", "no_speculation", "no_images", "compile_cache", "draft_model"),
    "kv_dtype",
}
_CPU_SETTINGS = (("device", "cpu"), ("gpu_layers", 0))


def check_options(options: LoadOptions) -> None:
    for option in given_options(options):
        setting = option.name, getattr(options, option.name)
        if option.name not in _OPTIONS and setting not in _CPU_SETTINGS:
            raise NeedsLlamaCpp(f"it is given {flag_name(option)}")


def check_file(file: GgufFile) -> None:
    if file.architecture not in ARCHITECTURES:
        raise NeedsLlamaCpp(f"it has the architecture {file.architecture}")
    if file.setting("pooling_type", 0) not in (0, 2**32 - 1):
        raise NeedsLlamaCpp("it embeds or reranks")
    for name, tensor in file.tensors.items():
        if tensor.type_id not in TENSOR_TYPES:
            raise NeedsLlamaCpp(f"its tensor {name} has ggml's type number {tensor.type_id}")
    if why := tokenizer.obstacle(file):
        raise NeedsLlamaCpp(why)
    if not ISA.features:
        raise NeedsLlamaCpp("this CPU has neither AVX2 nor Arm's dot product")
    # llama.cpp maps the file, so the system can page it in and out.
    if sum(path.stat().st_size for path in file.paths) > host.free_memory():
        raise NeedsLlamaCpp("it is larger than the free memory")
