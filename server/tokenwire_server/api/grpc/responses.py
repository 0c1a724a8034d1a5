"""Turn what the service gives into protobuf."""

from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message

from tokenwire.v1 import embedding_pb2
from tokenwire.v1 import generation_pb2 as pb
from tokenwire_backends import Capability, TokenLogprob
from tokenwire_backends.pooling import Vectors
from tokenwire_server.core import limits
from tokenwire_server.core.model import ServedModel
from tokenwire_server.core.types import CandidateScore, Chunk, EmbedRequest, Rank, Result, given

_FROM_MODEL = ("fingerprint", "versions", "template_hash", "tool_format", "reasoning_format")
_FROM_INFO = ("context_length", "revision", "device", "quantization", "execution_path", "fallbacks")
# These bound the encoding of a value, of what surrounds a vector, and of the rest of a response.
_FLOAT_BYTES, _EMBEDDING_BYTES, _RESPONSE_BYTES = 4, 8, 128


def of_chunk(chunk: Chunk, pieces: Sequence[bytes]) -> pb.GenerateResponse:
    """`pieces` are the bytes of each token, by id."""
    delta, counts = chunk.delta, chunk.usage
    response = pb.GenerateResponse(text=delta.text, token_ids=delta.token_ids)
    usage = response.usage
    usage.prompt_tokens, usage.completion_tokens = counts.prompt_tokens, counts.completion_tokens
    usage.total_tokens = counts.prompt_tokens + counts.completion_tokens
    usage.cached_tokens, usage.estimated = counts.cached_tokens, counts.estimated
    if delta.choice or delta.reasoning:
        response.index, response.reasoning = delta.choice, delta.reasoning
    for call in delta.tool_calls:
        response.tool_calls.add(**vars(call))
    for logprob in delta.logprobs:
        _fill(response.logprobs.add(), logprob, pieces)
    for logprob in delta.prompt_logprobs:
        _fill(response.prompt_logprobs.add(), logprob, pieces)
    if ending := delta.ending:
        response.finish_reason = getattr(pb, f"FINISH_REASON_{ending.reason.name}")
        response.stop_sequence = ending.stop_sequence
    if chunk.start:
        response.start.CopyFrom(pb.Start(**chunk.start._asdict()))
    if chunk.progress:
        response.progress.CopyFrom(pb.Progress(**chunk.progress._asdict()))
    if chunk.timing:
        for name, seconds in chunk.timing._asdict().items():
            getattr(response.timing, name).FromNanoseconds(round(seconds * 1e9))
    return response


def _fill(entry: pb.Logprob, source: TokenLogprob, pieces: Sequence[bytes]) -> None:
    entry.token_id, entry.token_bytes = source.token_id, pieces[source.token_id]
    if source.logprob is not None:
        entry.logprob = source.logprob
    for token, logprob in zip(source.best_ids, source.best_logprobs, strict=True):
        entry.alternatives.add(token_id=token, token_bytes=pieces[token], logprob=logprob)


def of_scores(result: Result[list[CandidateScore]]) -> pb.ScoreResponse:
    scores = [score._asdict() for score in result.value]
    return pb.ScoreResponse(scores=scores, **_counts(result))


def of_ranks(result: Result[list[Rank]]) -> embedding_pb2.RerankResponse:
    ranks = [{"index": place, "score": score} for place, score in result.value]
    return embedding_pb2.RerankResponse(ranks=ranks, **_counts(result))


def check_embeddings_fit(request: EmbedRequest, model: ServedModel) -> None:
    """Refuse, before anything is computed, the vectors that a client could not receive."""
    size = _EMBEDDING_BYTES + _FLOAT_BYTES * model.embedding_size(request.dimensions)
    most = (limits.RESPONSE_BYTES - _RESPONSE_BYTES) // size
    if most < len(request.inputs) <= limits.INPUTS:
        limits.check_response(limits.RESPONSE_BYTES + 1, f"send at most {most} inputs at a time")


def encode_embeddings(result: Result[Vectors], model: ServedModel) -> bytes:
    response = embedding_pb2.EmbedResponse(fingerprint=model.fingerprint, **_counts(result))
    for vector in result.value:
        response.embeddings.add(values=vector.tolist())
    return response.SerializeToString()


def _counts(result: Result[Any]) -> dict[str, Any]:
    prompt, completion, cached, *_ = result.usage
    usage = {"prompt_tokens": prompt, "completion_tokens": completion, "cached_tokens": cached}
    usage["total_tokens"] = prompt + completion
    return {"usage": usage, "truncated_tokens": result.truncated_tokens}


def serialize(response: Message, hint: str) -> bytes:
    payload = response.SerializeToString()
    limits.check_response(len(payload), hint)
    return payload


def content_bytes(message: pb.GenerateResponse) -> int:
    """Return the least that a message adds to the size of the whole answer."""
    parts = (*message.logprobs, *message.prompt_logprobs, *message.tool_calls)
    texts = (message.text + message.reasoning).encode()
    return len(texts) + len(message.token_ids) + sum(part.ByteSize() for part in parts)


def of_model(model: ServedModel) -> pb.GetModelResponse:
    info, capabilities = model.info, model.capabilities
    in_force = {
        "max_concurrent": info.max_concurrent,
        "max_tokens": model.max_tokens_cap,
        "max_queue": model.max_queue,
        "choices": model.max_choices if Capability.N in capabilities else 1,
    }
    # Each other limit is the constant of the same name.
    for name in pb.Limits.DESCRIPTOR.fields_by_name.keys() - in_force.keys():
        in_force[name] = getattr(limits, name.upper())
    return pb.GetModelResponse(
        model=model.name,
        backend=model.backend_name,
        vocab_size=len(model.vocabulary.pieces) if Capability.TOKENIZE in capabilities else 0,
        capabilities=sorted(capabilities),
        defaults=given(model.defaults),
        limits=in_force,
        adapters=sorted(info.adapters),
        dimensions=model.embedding_size(None),
        prompts=model.pooling.prompts if model.pooling else {},
        **{name: getattr(model, name) for name in _FROM_MODEL},
        **{name: getattr(info, name) for name in _FROM_INFO},
    )
