"""Build the messages that go back to a caller."""

from google.protobuf.message import Message

from tokenwire.v1 import generation_pb2 as pb
from tokenwire_server.errors import CallError, Reason
from tokenwire_server.model import ServedModel
from tokenwire_server.request import limits
from tokenwire_server.request.plan import Plan
from tokenwire_server.stream.answer import Delta
from tokenwire_server.telemetry.record import Record


class Responder:
    """Turns the deltas of one call into its messages, in order."""

    def __init__(self, model: ServedModel, plan: Plan, record: Record) -> None:
        self._record = record
        self._estimated = "token_counts" not in model.capabilities
        self._sent_tokens = len(plan.job.resumed_ids)
        self._start: pb.Start | None = pb.Start(
            request_id=record.request_id,
            model=model.name,
            fingerprint=model.fingerprint,
            seed=plan.seed,
            truncated_tokens=plan.truncated_tokens,
            resume_token=plan.resume_token,
        )

    def heartbeat(self, queue_position: int, prefilled_tokens: int) -> pb.GenerateResponse:
        response = self.message(Delta([], ""))
        response.progress.queue_position = queue_position
        response.progress.prefilled_tokens = prefilled_tokens
        return response

    def message(self, delta: Delta) -> pb.GenerateResponse:
        self._sent_tokens += delta.token_count
        response = pb.GenerateResponse(
            text=delta.text, token_ids=delta.token_ids, start=self._start
        )
        self._start = None
        usage = response.usage
        usage.prompt_tokens = self._record.prompt_tokens
        usage.completion_tokens = self._sent_tokens
        usage.total_tokens = self._record.prompt_tokens + self._sent_tokens
        usage.estimated = self._estimated
        if ending := delta.ending:
            response.finish_reason = getattr(pb, f"FINISH_REASON_{ending.reason.name}")
            response.stop_sequence = ending.stop_sequence
            record, timing = self._record, response.timing
            for duration, seconds in (
                (timing.queue, record.queue),
                (timing.first_token, record.first_token),
                (timing.total, record.last_token),
            ):
                duration.FromNanoseconds(round((seconds or 0) * 1e9))
        return response


def join(messages: list[pb.GenerateResponse]) -> pb.CompleteResponse:
    """Merging appends the lists and keeps the last of each other field; only text needs help."""
    response = pb.CompleteResponse(usage=messages[-1].usage)
    choice = response.choices.add()
    for message in messages:
        choice.MergeFrom(message)
    choice.text = "".join(message.text for message in messages)
    return response


def serialize(response: Message, advice: str) -> bytes:
    """A client would drop a larger message, with an error that does not say what to do."""
    payload = response.SerializeToString()
    if len(payload) > limits.RESPONSE_BYTES:
        message = f"the response has {len(payload)} bytes, too many for one message; {advice}"
        raise CallError(Reason.RESPONSE_TOO_LARGE, message)
    return payload


def describe(model: ServedModel) -> pb.GetModelResponse:
    facts = model.facts
    return pb.GetModelResponse(
        model=model.name,
        backend=model.backend_name,
        context_length=facts.context_length,
        vocab_size=len(model.vocabulary.pieces) if "tokenize" in model.capabilities else 0,
        capabilities=sorted(model.capabilities),
        fingerprint=model.fingerprint,
        defaults=model.defaults,
        limits=pb.Limits(
            request_bytes=limits.REQUEST_BYTES,
            messages=limits.MESSAGES,
            stop_sequences=limits.STOP_SEQUENCES,
            stop_sequence_bytes=limits.STOP_SEQUENCE_BYTES,
            stop_token_ids=limits.STOP_TOKEN_IDS,
            logit_bias_entries=limits.LOGIT_BIAS_ENTRIES,
            max_concurrent=facts.max_concurrent,
            max_tokens=model.max_tokens_cap,
            max_queue=model.max_queue,
        ),
        versions=model.versions,
        revision=facts.revision,
        device=facts.device,
        quantization=facts.quantization,
        template_hash=model.template_hash,
        adapters=sorted(facts.adapters),
    )
