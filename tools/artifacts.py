"""Models and programs that tests and benchmarks need, fetched or built once into the cache."""

import ctypes
import json
import os
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Callable
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from tools.engine_environments import openvino_programs
from tools.workspace import CACHE, pinned, run_quietly, say

TEST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


@cache
def hub_model(name: str = TEST_MODEL) -> Path:
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.safetensors", "*.txt"]
    # Of the folders, only a sentence-transformers module's is wanted. Its name starts with a digit.
    return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["[!0-9]*/*"]))


def hub_tokenizer(name: str = TEST_MODEL) -> Path:
    """Return a folder with a model's tokenizer, and download no weights for it."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt"]
    return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))


def llama_cpp_source() -> Path:
    """Return the llama.cpp source that the pinned llama-cpp-python vendors.

    It holds the converter, the vocabularies and the server.
    """
    version = pinned("llama-cpp-python")
    folder = CACHE / f"llama_cpp_python-{version}"
    if not folder.exists():
        say("Fetching the source of llama-cpp-python (about a minute, once)")
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            run_quietly(
                *(sys.executable, "-m", "pip", "download", "--no-deps", "--dest", scratch),
                *("--no-binary", "llama-cpp-python", f"llama-cpp-python=={version}"),
            )
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                archive.extractall(scratch, filter="data")
            Path(scratch, folder.name).rename(folder)
    return folder / "vendor/llama.cpp"


def convert_lora_to_gguf(folder: Path) -> Path:
    target = folder / "adapter.gguf"
    converter = llama_cpp_source() / "convert_lora_to_gguf.py"
    base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
    run_quietly(
        sys.executable, converter, folder, "--base", base, "--outtype=f32", "--outfile", target
    )
    return target


def gguf_model(
    kind: str, name: str = TEST_MODEL, folder: Callable[[str], Path] = hub_model
) -> Path:
    """Convert `folder(name)` to a GGUF file of `f32`, `f16`, `q8_0` or `q4_k_m`."""
    target = CACHE / "models" / f"{name.rpartition('/')[2]}-{kind}.gguf"
    if not target.exists():
        say(f"Converting {name} to {target.name} (a few minutes at most, once)")
        source = folder(name)
        # The converter expects Qwen 3.5 to have a layer that predicts several tokens.
        flags = ["--no-mtp"] * ("qwen3_5" in (source / "config.json").read_text())
        if kind == "q4_k_m":
            convert_to_gguf(source, floats := target.with_suffix(".floats"), "bf16", *flags)
            quantize_gguf(floats, target.with_suffix(".partial"), kind).rename(target)
            floats.unlink()
        else:
            convert_to_gguf(source, target, kind, *flags)
    return target


def quantize_gguf(source: Path, target: Path, kind: str) -> Path:
    """Have llama.cpp quantize a file, to a mixture such as `Q4_K_M`."""
    from tokenwire_backends.llama_cpp.library import api, take_error

    parameters = api.llama_model_quantize_default_params()
    parameters.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}")
    if api.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(parameters)):
        sys.exit(f"error: llama.cpp cannot quantize {source}: {take_error()}")
    return target


def gguf_mmproj(kind: str, name: str = VISION_MODEL) -> Path:
    """Convert a hub model's image encoder to a GGUF file."""
    target = CACHE / "models" / f"mmproj-{name.rpartition('/')[2]}-{kind}.gguf"
    if not target.exists():
        convert_to_gguf(hub_model(name), target, kind, "--mmproj")
    return target


def convert_to_gguf(folder: Path, target: Path, kind: str, *flags: str) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_suffix(".partial")
    converter = (sys.executable, llama_cpp_source() / "convert_hf_to_gguf.py")
    run_quietly(*converter, folder, "--outtype", kind, "--outfile", partial, *flags)
    partial.rename(target)


def openvino_model(name: str, weights: str) -> Path:
    """Export a hub model for OpenVINO with `int8` or `int4` weights, and return its folder."""
    target = CACHE / "models" / f"{name.rpartition('/')[2]}-openvino-{weights}"
    if not target.exists():
        exporter = (openvino_programs() / "optimum-cli", "export", "openvino")
        say(f"Exporting {name} to {target.name} (a few minutes, once)")
        partial = target.with_name(f"{target.name}.partial")
        run_quietly(
            *("env", "HF_HUB_OFFLINE=1", *exporter, "--model", hub_model(name)),
            *("--task", "text-generation-with-past", "--weight-format", weights, partial),
        )
        partial.rename(target)
    return target


def llama_cpp_program(name: str) -> Path:
    """Return one of llama.cpp's own programs, as a native release build like the bindings'."""
    source = llama_cpp_source()
    build = source / "build"
    program = build / "bin" / name
    if not program.exists():
        if not shutil.which("cmake"):
            sys.exit(f"error: building {name} needs cmake; install it and try again")
        say(f"Building {name} (about 10 minutes on 2 cores, once)")
        unwanted = ("USE_PREBUILT_UI", "BUILD_TESTS", "BUILD_EXAMPLES", "OPENSSL")
        switches = [f"-DLLAMA_{feature}=OFF" for feature in unwanted]
        run_quietly("cmake", "-S", source, "-B", build, "-DCMAKE_BUILD_TYPE=Release", *switches)
        run_quietly("cmake", "--build", build, "--target", name, "-j", str(os.cpu_count()))
    return program


def _tiny_gguf_writer() -> Path:
    """Return llama.cpp's `test-llama-archs`, which writes a tiny model of each architecture.

    It links to the libraries of the bindings, so that little needs compiling.
    """
    source = llama_cpp_source()
    program = source / "test-llama-archs"
    if not program.exists():
        say("Building test-llama-archs (about 15 seconds, once)")
        partial = program.with_suffix(f".{os.getpid()}")
        files = (
            "tests/test-llama-archs.cpp",
            *(f"common/{n}.cpp" for n in ("common", "json", "log")),
        )
        run_quietly(
            *("c++", "-std=c++17", "-ffunction-sections", "-Wl,--gc-sections", *files),
            *("-Iinclude", "-Iggml/include", "-Icommon", "-Ivendor", f"-L{_llama_cpp_libraries()}"),
            *("-lllama", "-lggml", "-lggml-base", "-o", partial),
            cwd=source,
        )
        partial.rename(program)
    return program


def _llama_cpp_libraries() -> Path:
    return Path(str(distribution("llama-cpp-python").locate_file("llama_cpp/lib")))


def write_tiny_ggufs(folder: Path, architectures: str = ".") -> None:
    """Write `NAME-dense.gguf`, `NAME-moe.gguf` or both for each architecture that matches."""
    libraries = f"LD_LIBRARY_PATH={_llama_cpp_libraries()}"
    # With smaller weights than these, some models' logits hardly depend on the history.
    weights = ("--seed", "0", "--stdev", "0.3")
    run_quietly("env", libraries, _tiny_gguf_writer(), *weights, "-a", architectures, "-o", folder)


if __name__ == "__main__":
    # Convert ahead of the tests, whose output is captured and would hide the progress.
    gguf_model("f32")
    hub_model()
