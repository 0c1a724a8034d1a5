"""Serve a GGUF model from its cached program. The first start has that program made."""

import hashlib
import logging
import pickle
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tokenwire_backends.errors import LoadError, NeedsLlamaCpp
from tokenwire_backends.interface import Engine, ModelInfo
from tokenwire_backends.loading import host
from tokenwire_backends.loading.gguf.file import GgufFile
from tokenwire_backends.loading.gguf.info import describe
from tokenwire_backends.loading.gguf.tokenizer import FileTokenizer
from tokenwire_backends.loading.sources import gguf_file, gguf_parts
from tokenwire_backends.loading.watch import WatchedFiles
from tokenwire_backends.options import LoadOptions
from tokenwire_backends.runtime.cores import EngineThreads
from tokenwire_backends.runtime.drafts.prediction import use_prediction_layer
from tokenwire_backends.runtime.engine import BatchedBackend, LoadedModel
from tokenwire_backends.runtime.host_sampling import HostSamplingRunner
from tokenwire_backends.runtime.loop import BatchLoop, loop_capabilities
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.runtime.sampler import Logits
from tokenwire_backends.runtime.sizing import Sizes
from tokenwire_backends.transformers.batch import ForwardBatch
from tokenwire_backends.transformers.cpu.compiler.cache import cached
from tokenwire_backends.transformers.cpu.compiler.isa import ISA
from tokenwire_backends.transformers.cpu.compiler.jit import COMPILER, start_module
from tokenwire_backends.transformers.cpu.compiler.machine_code import TARGET
from tokenwire_backends.transformers.cpu.kernels.formats import FLOAT_FORMATS
from tokenwire_backends.transformers.cpu.program import Program
from tokenwire_backends.transformers.cpu.threads import set_threads
from tokenwire_backends.transformers.gguf.obstacles import check_file, check_options
from tokenwire_backends.transformers.gguf.rope import LONG_ROPE
from tokenwire_backends.transformers.gguf.saved import SavedProgram, restore
from tokenwire_backends.transformers.paged import PagedModel, fit_sizes

log = logging.getLogger(__name__)

_LIBRARIES = ("torch", "transformers", "gguf", "numpy", "tokenizers")


class _ProgramModel(PagedModel):
    def __init__(self, saved: SavedProgram) -> None:
        self.program, self.blocks, self.states = Program(saved.graph), saved.blocks, saved.states
        self.window_blocks, self.can_truncate = saved.window_blocks, saved.can_truncate
        self.hidden_size = saved.hidden_size
        # Binding the program shows what a block and a slot hold.
        self.resize(Sizes(context_length=1, slots=1, cache_tokens=1, batch_tokens=1))

    def forward(self, segments: Sequence[Segment]) -> Logits:
        self.begin(batch := ForwardBatch(segments))
        return self.keep_hidden(self.program.run(batch, {}))


def create(options: LoadOptions) -> Engine:
    return BatchedBackend(prepare(options))


def prepare(options: LoadOptions) -> Callable[[], LoadedModel]:
    """Return the function that loads the model, or raise `NeedsLlamaCpp`."""
    check_options(options)
    source = gguf_file(options.model, options.revision)
    # Several steps open the files by name, and a program that mixed two of them must not be kept.
    files = WatchedFiles(filter(Path.exists, gguf_parts(path := source.path.absolute())))
    with files.reading():
        check_file(file := GgufFile(path))
        facts = describe(options.model, file) | {"revision": source.revision}
        # Only LongRoPE's program depends on the context.
        context = options.context_length if LONG_ROPE["long_factor"] in file.tensors else None
        predicts = options.drafts_by_itself and bool(file.setting("nextn_predict_layers"))
        settings = context, predicts, _kv_dtype(options, file)
        key = _cache_key(file, facts["tensor_fingerprint"], settings)
    threads = options.threads or host.usable_threads()
    COMPILER.cache = host.private_folder(host.compile_cache(options.compile_cache))
    saved = cached(COMPILER.cache, key, files.reading()(partial(_trace, path, *settings, threads)))
    # The list lets go of the bytes once they are read.
    return files.reading()(partial(_load, options, file, files, [saved], facts, threads))


def _kv_dtype(options: LoadOptions, file: GgufFile) -> str:
    """By default, the cache is about as exact as the weights."""
    formats = {tensor.format for tensor in file.tensors.values()} - {"float32"}
    default = "int8" if formats - FLOAT_FORMATS.keys() else "float16" if formats else "float32"
    return options.kv_dtype or default


def _cache_key(file: GgufFile, *details: object) -> str:
    """Cover the file, and all the code that makes a program of it."""
    stats = [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in file.paths]
    digest = hashlib.sha256(repr([stats, details, TARGET, *map(version, _LIBRARIES)]).encode())
    package = Path(__file__).parents[2]
    for source in sorted([*package.glob("transformers/**/*.py"), *package.glob("loading/**/*.py")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:32]


def _trace(*request: object) -> bytes:
    log.info("compiling the model for this CPU, into %s", COMPILER.cache or "memory")
    with start_module(f"{__package__}.tracing") as process, closing(process.stdin):
        try:
            pickle.dump((COMPILER.cache, *request), process.stdin)
            process.stdin.flush()
            answer = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise NeedsLlamaCpp("its compiler was ended, perhaps for lack of memory") from error
    if isinstance(answer, LoadError):
        raise answer
    return bytes(answer)


def _load(
    options: LoadOptions,
    file: GgufFile,
    files: WatchedFiles,
    data: list[bytes],
    facts: dict[str, Any],
    threads: int,
) -> LoadedModel:
    set_threads(threads)
    built, program = pickle.loads(data.pop())
    # The tokenizer needs much memory for a moment, so it comes before the weights.
    tokenizer, saved = FileTokenizer(file, built), restore(program)
    for warning in saved.warnings:
        log.warning("%s", warning)
    model = _ProgramModel(saved.program)
    log.info("the KV cache holds %s", _kv_dtype(options, file))
    sizes = fit_sizes(model, model.memory(), options, saved.window, host.free_memory(), grows=True)
    model.resize(sizes)
    where = facts["quantization"], threads, ISA.name
    log.info("transformers: %s on cpu, %d threads, on the compiled path with %s", *where)
    runner = HostSamplingRunner(model, files)
    loop = BatchLoop.tuned(runner, options, EngineThreads(threads, set_threads))
    if saved.prediction:
        use_prediction_layer(loop, model, _ProgramModel(saved.prediction), tokenizer)
    COMPILER.finish()
    host.return_freed_memory()
    info = ModelInfo(
        context_length=sizes.context_length,
        end_ids=tokenizer.end_ids,
        max_concurrent=sizes.slots,
        capabilities=loop_capabilities(exact=True),
        device="cpu",
        execution_path="compiled",
        versions=saved.versions,
        **facts,
    )
    return LoadedModel(info, tokenizer, loop, short_window=saved.short_window)
