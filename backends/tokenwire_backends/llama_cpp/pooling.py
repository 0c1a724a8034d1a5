"""An embedding model or a reranker from a GGUF file."""

import ctypes
from collections.abc import Sequence
from functools import partial

import numpy as np

from tokenwire_backends.errors import LoadError
from tokenwire_backends.llama_cpp.bindings import Context, Model
from tokenwire_backends.llama_cpp.devices import gpus
from tokenwire_backends.llama_cpp.header import Header
from tokenwire_backends.llama_cpp.library import api, bind, operator_name
from tokenwire_backends.llama_cpp.original import Original, find_original
from tokenwire_backends.llama_cpp.setup import LlamaSetup
from tokenwire_backends.llama_cpp.tokenizer import LibraryTokenizer, word_piece
from tokenwire_backends.loading.gguf.info import identify
from tokenwire_backends.loading.gguf.vocabulary import GgufTokenizer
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

_POOLING_TYPES: dict[tuple[str, ...], int] = {
    (): api.LLAMA_POOLING_TYPE_RANK,
    ("cls",): api.LLAMA_POOLING_TYPE_CLS,
    ("mean",): api.LLAMA_POOLING_TYPE_MEAN,
    ("lasttoken",): api.LLAMA_POOLING_TYPE_LAST,
}

# `op_params` follows a tensor's type, buffer, shape, strides and operator.
_OP_PARAMS_OFFSET = 84
_unary_name = bind("ggml_unary_op_name", ctypes.c_char_p, ctypes.c_int)


def pools(header: Header, options: LoadOptions) -> bool:
    """A file that names no pooling can be given one by `--original` or `--engine-arg`."""
    has_head = not header.is_causal and (header.has_pooler or header.has_classifier)
    chosen = str(options.engine_args.get("pooling_type", "")).lower() in ("mean", "cls", "last")
    has_pooling = header.pooling_type > api.LLAMA_POOLING_TYPE_NONE
    return has_pooling or has_head or chosen or bool(options.original)


def load_pooler(options: LoadOptions, setup: LlamaSetup, header: Header) -> LoadedPooler:
    refuse_generation_options(options)
    original = find_original(options, setup.source.path)
    pooling_type = _pooling_type(options.model, setup, original)
    model = setup.load(adds_spaces=True)
    if original:
        original.check_conversion(options.model, model, header)
    if reranks := pooling_type == api.LLAMA_POOLING_TYPE_RANK:
        _check_reranker(options.model, model, header, original)
    width = 1 if reranks else model.output_width
    pooling = original.files.info(width) if original else _bare_info(model, reranks=reranks)

    trained_length = original.files.trained_length if original else None
    longest = min(trained_length or _DEFAULT_CONTEXT, _DEFAULT_CONTEXT)
    context_length = pooling_context(options, model.window, longest)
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
    answers = bool(original and original.files.modules.score_tokens)
    pool = partial(_log_odds, context) if answers else partial(_pool, context, width)
    pool([PoolingInput([0], 1)])
    info = setup.info(
        [gpu.name for gpu in gpus()] if setup.gpu_layers else [],
        **identify(setup.file, *(original.paths if original else ())),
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
        tokenizer=_tokenizer(model, original),
        batch_tokens=batch_tokens,
        pool=pool,
        threads=None if setup.gpu_layers else threads,
    )


def _pooling_type(name: str, setup: LlamaSetup, original: Original | None) -> int:
    chosen: int | None = setup.arguments.context.get("pooling_type")
    if original:
        original.files.check_for_native_engine("llama.cpp")
        own = _POOLING_TYPES[original.files.modes]
        if chosen not in (None, own):
            what = f"--engine-arg pooling_type contradicts the files of {original.files.name}"
            raise LoadError(f"{what}; leave it out")
        return own
    if chosen is None:
        what = f"{name} does not say which length limit, prompts and Dense layers its model has"
        raise LoadError(f"{what}; name the model that it was converted from with --original")
    if chosen <= api.LLAMA_POOLING_TYPE_NONE:
        raise LoadError("--engine-arg pooling_type must be mean, cls, last or rank for this model")
    return chosen


def _bare_info(model: Model, *, reranks: bool) -> PoolingInfo:
    """Return the info of a file with no original, which pools as the operator has said."""
    if reranks:
        before, between, after = model.pair_frame()
        return PoolingInfo(dimensions=0, frame=Frame(before, between, after), sigmoid=True)
    return PoolingInfo(dimensions=model.output_width, frame=_frame(model), normalizes=True)


def _tokenizer(model: Model, original: Original | None) -> GgufTokenizer:
    if original:
        return LibraryTokenizer(model, original.tokenizer)
    if model.metadata("tokenizer.ggml.model") == "bert":
        return LibraryTokenizer(model, word_piece(model))
    return GgufTokenizer(model)


def _pool(context: Context, width: int, inputs: Sequence[PoolingInput]) -> Vectors:
    return context.pool([each.token_ids for each in inputs], width)


def _log_odds(context: Context, inputs: Sequence[PoolingInput]) -> Vectors:
    """llama.cpp gives the softmax of the logits of "yes" and "no". Return their difference."""
    logprobs = np.log(np.maximum(_pool(context, 2, inputs), np.finfo(np.float32).tiny))
    scores: Vectors = logprobs[:, :1] - logprobs[:, 1:]
    return scores


def _check_reranker(name: str, model: Model, header: Header, original: Original | None) -> None:
    hint, labels = "serve the original with --backend transformers", 1
    if original and (tokens := original.files.modules.score_tokens):
        # The converter makes a head of these two rows of the output layer, for Qwen 3 alone.
        answers, labels = tuple(map(original.tokenizer.token_to_id, ("yes", "no"))), 2
        if tokens != answers or model.architecture != "qwen3":
            raise LoadError(f"llama.cpp cannot score with the LogitScore module of {name}; {hint}")
    if not (header.has_pooler or header.has_classifier) or model.labels != labels:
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
