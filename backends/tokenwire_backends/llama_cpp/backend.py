"""Load a GGUF model. One that generates goes on the batch loop."""

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from tokenwire_backends.capabilities import Capability
from tokenwire_backends.errors import LoadError
from tokenwire_backends.interface import Engine
from tokenwire_backends.llama_cpp import bindings
from tokenwire_backends.llama_cpp.devices import MemoryUse
from tokenwire_backends.llama_cpp.fit import Fit
from tokenwire_backends.llama_cpp.header import read_header
from tokenwire_backends.llama_cpp.model import LlamaCppModel
from tokenwire_backends.llama_cpp.pooling import load_pooler, pools
from tokenwire_backends.llama_cpp.rope import keeps_short_factors, scaled_window
from tokenwire_backends.llama_cpp.setup import LlamaSetup
from tokenwire_backends.loading import host
from tokenwire_backends.loading.gguf.info import describe
from tokenwire_backends.loading.gguf.vocabulary import GgufTokenizer
from tokenwire_backends.options import LoadOptions
from tokenwire_backends.runtime.cores import EngineThreads
from tokenwire_backends.runtime.engine import BatchedBackend, ImageSupport, LoadedModel
from tokenwire_backends.runtime.host_sampling import HostSamplingRunner
from tokenwire_backends.runtime.loop import BatchLoop, loop_capabilities
from tokenwire_backends.runtime.pooling_engine import PoolingEngine
from tokenwire_backends.runtime.sizing import MOST_EXTRA_LOGIT_ROWS

# Each cached prefix takes one of llama.cpp's sequence ids, which are few. If it also takes a state
# or a window, it gets room for a saved state and an answer for each slot.
_SPARE_SLOTS, _SPARE_STATES_PER_SLOT, _LEAST_SPARE_STATES = 48, 2, 8


def create(options: LoadOptions) -> Engine:
    setup = LlamaSetup(options)
    if pools(header := read_header(setup.file), options):
        return PoolingEngine(partial(load_pooler, options, setup, header))
    return BatchedBackend(partial(load_model, options, setup))


def load_model(options: LoadOptions, setup: LlamaSetup | None = None) -> LoadedModel:
    setup = setup or LlamaSetup(options)
    outline = setup.outline()
    # Left to itself, llama.cpp chooses LongRoPE's factors by the size of the cache that all share.
    short = keeps_short_factors(outline, options.context_length)
    model = setup.load(short_rope_of=outline.architecture if short else "")
    if not model.is_decoder_only:
        hint = "serve a decoder-only language model, or name an embedder's source with --original"
        raise LoadError(f"{options.model} is a {model.architecture} model; {hint}")
    if model.architecture == "cogvlm":
        # Its graph ignores which rows are asked for, and gives those of a batch's first tokens.
        raise LoadError(f"llama.cpp gives wrong logits for cogvlm; serve {options.model} elsewhere")
    loras = {name: model.load_lora(Path(path)) for name, path in options.adapters.items()}

    tokenizer, encoder = GgufTokenizer(model), None
    if setup.mmproj:
        try:
            from tokenwire_backends.llama_cpp.vision import MtmdEncoder
        except FileNotFoundError as error:
            hint = "install llama-cpp-python again, without -DLLAVA_BUILD=OFF"
            raise LoadError(f"--mmproj needs llama.cpp's mtmd library; {hint}") from error
        how = {"gpu": bool(setup.gpu_layers), "exact": setup.is_exact(model)}
        encoder = MtmdEncoder(
            setup.mmproj, model, tokenizer.vocabulary, threads=setup.threads, **how
        )

    def parameters(cache_tokens: int, sequences: int, batch_tokens: int) -> dict[str, Any]:
        return setup.context_parameters(
            model,
            n_ctx=cache_tokens,
            n_batch=batch_tokens,
            n_seq_max=sequences,
            n_outputs_max=sequences + MOST_EXTRA_LOGIT_ROWS,
        )

    def measure(*sizes: int) -> MemoryUse:
        with closing(bindings.Context(outline, **parameters(*sizes))) as context:
            return context.memory_use()

    fit = Fit(measure, host.free_memory())
    most_spare = partial(_most_spare_slots, options, model)
    window = scaled_window(model, setup.arguments.context)
    sizes, spare = fit.choose(options, window=window, attends=model.attends, most_spare=most_spare)
    if model.attends and not fit.gpus:
        sizes = fit.grow(sizes, spare, options, flash=setup.has_flash_attention(model))
    info = setup.info(
        [gpu.name for gpu in fit.gpus],
        **describe(options.model, setup.file, *filter(None, [setup.mmproj])),
        context_length=sizes.context_length,
        end_ids=model.end_ids(),
        max_concurrent=sizes.slots,
        capabilities=loop_capabilities(exact=setup.is_exact(model)) | {Capability.LORA},
        adapters=dict.fromkeys(loras, 0),
    )
    chosen = parameters(sizes.cache_tokens, sizes.slots + spare, sizes.batch_tokens)
    mrope = bool(encoder and encoder.uses_mrope)
    served = LlamaCppModel(model, sizes, loras, chosen, mrope=mrope)
    cpu_threads = None if fit.gpus else EngineThreads(served.threads, served.use_threads)
    loop = BatchLoop.tuned(HostSamplingRunner(served), options, cpu_threads)
    longest_bidirectional = min(sizes.batch_tokens, served.ubatch_tokens)
    cached = not options.no_prefix_cache
    images = ImageSupport(encoder, longest_bidirectional, cached) if encoder else None
    return LoadedModel(info, tokenizer, loop, images)


def _most_spare_slots(options: LoadOptions, model: bindings.Model, slots: int) -> int:
    if options.no_prefix_cache:
        return 0
    wanted = _SPARE_SLOTS
    if model.has_recurrent_state or model.sliding_window:
        wanted = max(_SPARE_STATES_PER_SLOT * slots, _LEAST_SPARE_STATES)
    return min(wanted, bindings.MAX_SEQUENCES - slots)
