"""Check the values of a request against the ranges that the proto states."""

from collections.abc import Collection
from math import inf

from google.protobuf.message import Message

from tokenwire.v1 import generation_pb2 as pb
from tokenwire_server.errors import invalid
from tokenwire_server.request import limits

_MAX_BIAS = 100
_RANGES: dict[str, dict[str, tuple[float, float]]] = {
    "sampling": {
        "temperature": (0, 100),
        "top_p": (0, 1),
        "top_k": (0, inf),
        "min_p": (0, 1),
        "repetition_penalty": (0.01, 100),
        "frequency_penalty": (-100, 100),
        "presence_penalty": (-100, 100),
    },
    "stopping": {"max_tokens": (1, inf), "min_tokens": (0, inf)},
    "output": {
        "min_chunk_tokens": (0, inf),
        "logprobs": (0, limits.LOGPROBS),
        "prompt_logprobs": (0, limits.LOGPROBS),
    },
}


def check_options(options: pb.GenerateRequest | pb.Defaults, vocab_size: float = inf) -> None:
    """Check `sampling`, `stopping` and `output`, whether a caller or the operator set them."""
    for section, ranges in _RANGES.items():
        values: Message = getattr(options, section)
        for field, value in values.ListFields():
            if field.name in ranges:
                check_range(f"{section}.{field.name}", value, *ranges[field.name])

    sampling, stopping = options.sampling, options.stopping
    if sampling.HasField("top_p") and not sampling.top_p:
        raise invalid("sampling.top_p", "must be above 0; 1 turns it off")
    limits.check_size("sampling.logit_bias", sampling.logit_bias, limits.LOGIT_BIAS_ENTRIES)
    check_token_ids("sampling.logit_bias", list(sampling.logit_bias), vocab_size)
    for token, bias in sampling.logit_bias.items():
        check_range(f"sampling.logit_bias[{token}]", bias, -_MAX_BIAS, _MAX_BIAS)

    check_stop_sequences("stopping.sequences", stopping.sequences)
    limits.check_size("stopping.token_ids", stopping.token_ids, limits.STOP_TOKEN_IDS)
    check_token_ids("stopping.token_ids", stopping.token_ids, vocab_size)
    if stopping.HasField("max_tokens") and stopping.min_tokens > stopping.max_tokens:
        message = f"is {stopping.min_tokens}, above max_tokens of {stopping.max_tokens}"
        raise invalid("stopping.min_tokens", message)


def check_stop_sequences(field: str, sequences: Collection[str]) -> None:
    limits.check_size(field, sequences, limits.STOP_SEQUENCES)
    for index, sequence in enumerate(sequences):
        if not sequence:
            raise invalid(f"{field}[{index}]", "is empty")
        encoded = sequence.encode()
        limits.check_size(f"{field}[{index}]", encoded, limits.STOP_SEQUENCE_BYTES, "bytes")


def check_token_ids(field: str, ids: Collection[int], vocab_size: float) -> None:
    # A Python loop lets go of the GIL on the way; `min` and `max` over millions of ids would not.
    for token in ids:
        if not 0 <= token < vocab_size:
            raise invalid(field, f"token id {token} is outside the vocabulary of {vocab_size}")


def check_range(field: str, value: float, low: float, high: float) -> None:
    # Written so that NaN, which fails every comparison, is refused.
    if not low <= value <= high:
        expected = f"{low} or more" if high == inf else f"from {low} to {high}"
        raise invalid(field, f"must be {expected}, not {value}")
