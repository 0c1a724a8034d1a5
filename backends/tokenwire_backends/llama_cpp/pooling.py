"""An embedding model or a reranker from a GGUF file."""

import ctypes
from collections.abc import Sequence
from functools import partial

from tokenwire_backends.errors import LoadError
from tokenwire_backends.llama_cpp.bindings import Context, Model
from tokenwire_backends.llama_cpp.devices import gpus
from tokenwire_backends.llama_cpp.header import Header
from tokenwire_backends.llama_cpp.library import api, bind, operator_name
from tokenwire_backends.llama_cpp.setup import LlamaSetup
from tokenwire_backends.llama_cpp.tokenizer import GgufTokenizer
from tokenwire_backends.options import LoadOptions, refuse_generation_options
from tokenwire_backends.pooling import (
    Frame,
    PoolingInfo,
    PoolingInput,
    Vectors,
    pooling_capabilities,
)
from tokenwire_backends.runtime.cores import EngineThreads
from tokenwire_backends.runtime.pooling_engine import LoadedPooler, pooling_context

# llama.cpp scores every pair of tokens in a batch, even of different inputs, and then masks them.
# So a batch is kept small, and the buffers of a very long context are made only on request.
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS, _DEFAULT_CONTEXT = 256, 2048, 8192

# `op_params` follows a tensor's type, buffer, shape, strides and operator.
_OP_PARAMS_OFFSET = 84
_unary_name = bind("ggml_unary_op_name", ctypes.c_char_p, ctypes.c_int)


def pools(header: Header, options: LoadOptions) -> bool:
    """A file that names no pooling can be given one with `--engine-arg pooling_type`."""
    has_head = not header.is_causal and (header.has_pooler or header.has_classifier)
    chosen = str(options.engine_args.get("pooling_type", "")).lower() in ("mean", "cls", "last")
    return header.pooling_type > api.LLAMA_POOLING_TYPE_NONE or has_head or chosen


def load_pooler(options: LoadOptions, setup: LlamaSetup, header: Header) -> LoadedPooler:
    refuse_generation_options(options)
    model = setup.load(adds_spaces=True)
    own_type = header.pooling_type or api.LLAMA_POOLING_TYPE_RANK
    pooling_type = setup.arguments.context.get("pooling_type", own_type)
    if pooling_type <= api.LLAMA_POOLING_TYPE_NONE:
        raise LoadError("--engine-arg pooling_type must be mean, cls, last or rank for this model")
    if pooling_type == api.LLAMA_POOLING_TYPE_RANK:
        _check_reranker(options.model, model, header)
        before, between, after = model.pair_frame()
        pooling = PoolingInfo(dimensions=0, frame=Frame(before, between, after), sigmoid=True)
    else:
        # A file does not say whether to normalize, and nearly all models do.
        pooling = PoolingInfo(dimensions=model.output_width, frame=_frame(model), normalizes=True)

    context_length = pooling_context(options, model.window, _DEFAULT_CONTEXT)
    batch_tokens = _GPU_BATCH_TOKENS if setup.gpu_layers else _CPU_BATCH_TOKENS
    parameters = setup.context_parameters(
        model,
        **dict.fromkeys(("n_ctx", "n_batch", "n_ubatch"), max(batch_tokens, context_length)),
        n_seq_max=options.batch_inputs,
        embeddings=True,
        pooling_type=pooling_type,
    )
    if parameters["n_ubatch"] < parameters["n_batch"]:
        raise LoadError("--engine-arg n_ubatch must hold a whole input; use --context-length")
    if model.architecture == "bert" and setup.is_exact(model):
        parameters["cb_eval"] = _use_exact_gelu
    context = Context(model, **parameters)
    pool = partial(_pool, context, pooling.dimensions or 1)
    pool([PoolingInput([0], 1)])
    info = setup.info(
        model,
        [gpu.name for gpu in gpus()] if setup.gpu_layers else [],
        context_length=context_length,
        max_concurrent=options.batch_inputs,
        capabilities=pooling_capabilities(pooling),
        end_ids=frozenset(),
        chat_template=None,
        sampling_defaults={},
    )
    threads = EngineThreads(setup.threads, lambda count: context.set_threads(count, count))
    return LoadedPooler(
        info=info,
        pooling=pooling,
        tokenizer=GgufTokenizer(model),
        batch_tokens=batch_tokens,
        pool=pool,
        threads=None if setup.gpu_layers else threads,
    )


def _pool(context: Context, width: int, inputs: Sequence[PoolingInput]) -> Vectors:
    return context.pool([each.token_ids for each in inputs], width)


def _check_reranker(name: str, model: Model, header: Header) -> None:
    hint = "serve the original with --backend transformers"
    if not (header.has_pooler or header.has_classifier) or model.labels != 1:
        raise LoadError(f"{name} has no head that gives one score for a pair; {hint}")
    if model.architecture == "bert" and (header.token_types > 1 or not header.has_pooler):
        cause = "it ignores token types, and its converter drops the pooler"
        raise LoadError(f"llama.cpp gives wrong scores for BERT rerankers, since {cause}; {hint}")


def _frame(model: Model) -> Frame:
    text = model.tokenize("a", parse_special=False)
    framed = tuple(model.tokenize("a", parse_special=False, add_special=True))
    start = framed.index(text[0])
    return Frame(before=framed[:start], after=framed[start + len(text) :])


_EXACT_GELU = next(op for op in range(64) if _unary_name(op) == b"GELU_ERF")


@api.ggml_backend_sched_eval_callback  # type: ignore[untyped-decorator]
def _use_exact_gelu(node: int, *_: object) -> bool:
    """Swap the GELU of a graph that is about to run.

    llama.cpp gives BERT the tanh form from a float16 table, where the models were trained with erf.
    """
    if operator_name(node) == b"GELU":
        ctypes.c_int32.from_address(node + _OP_PARAMS_OFFSET).value = _EXACT_GELU
    return False
