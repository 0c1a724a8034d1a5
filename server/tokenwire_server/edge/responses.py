"""Build the messages that go back to a caller."""

from dataclasses import asdict

from google.protobuf.message import Message

from tokenwire.v1 import generation_pb2 as pb
from tokenwire_backends import Score
from tokenwire_server.errors import CallError, Reason
from tokenwire_server.model import ServedModel
from tokenwire_server.planning.plan import Plan
from tokenwire_server.request import limits
from tokenwire_server.stream.delta import Delta
from tokenwire_server.telemetry.record import Record


class Responder:
    """Turns the deltas of one call into its messages, in order."""

    def __init__(self, model: ServedModel, plan: Plan, record: Record) -> None:
        self.unfinished = len(plan.choices)
        self._record = record
        self._pieces = model.vocabulary.pieces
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
        response = pb.GenerateResponse(text=delta.text, token_ids=delta.token_ids)
        if self._start:
            response.start.CopyFrom(self._start)
            self._start = None
        if (
            delta.choice
            or delta.reasoning
            or delta.tool_calls
            or delta.scores
            or delta.prompt_scores
        ):
            self._add_details(response, delta)
        usage = response.usage
        usage.prompt_tokens = self._record.prompt_tokens
        usage.completion_tokens = self._sent_tokens
        usage.total_tokens = self._record.prompt_tokens + self._sent_tokens
        usage.cached_tokens = self._record.cached_tokens
        usage.estimated = self._estimated
        if ending := delta.ending:
            response.finish_reason = getattr(pb, f"FINISH_REASON_{ending.reason.name}")
            response.stop_sequence = ending.stop_sequence
            self.unfinished -= 1
        if not self.unfinished:
            record, timing = self._record, response.timing
            for duration, seconds in (
                (timing.queue, record.queue),
                (timing.first_token, record.first_token),
                (timing.total, record.last_token),
            ):
                duration.FromNanoseconds(round((seconds or 0) * 1e9))
        return response

    def _add_details(self, response: pb.GenerateResponse, delta: Delta) -> None:
        response.index, response.reasoning = delta.choice, delta.reasoning
        for call in delta.tool_calls:
            response.tool_calls.add(**asdict(call))
        for score in delta.scores:
            self._fill(response.logprobs.add(), score)
        for score in delta.prompt_scores:
            self._fill(response.prompt_logprobs.add(), score)

    def _fill(self, entry: pb.Logprob, score: Score) -> None:
        entry.token_id, entry.token_bytes = score.token_id, self._pieces[score.token_id]
        if score.logprob is not None:
            entry.logprob = score.logprob
        for token, logprob in zip(score.best_ids, score.best_logprobs, strict=True):
            entry.alternatives.add(token_id=token, token_bytes=self._pieces[token], logprob=logprob)


def serialize(response: Message, advice: str) -> bytes:
    """A client would drop a larger message, with an error that does not say what to do."""
    payload = response.SerializeToString()
    if len(payload) > limits.RESPONSE_BYTES:
        message = f"the response has {len(payload)} bytes, too many for one message; {advice}"
        raise CallError(Reason.RESPONSE_TOO_LARGE, message)
    return payload


def describe(model: ServedModel) -> pb.GetModelResponse:
    facts, chat = model.facts, model.chat_format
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
            choices=model.max_choices if "n" in model.capabilities else 1,
            logprobs=limits.LOGPROBS,
            tools=limits.TOOLS,
            constraint_bytes=limits.CONSTRAINT_BYTES,
            json_depth=limits.JSON_DEPTH,
        ),
        versions=model.versions,
        revision=facts.revision,
        device=facts.device,
        quantization=facts.quantization,
        execution_path=facts.execution_path,
        fallbacks=facts.fallbacks,
        template_hash=model.template_hash,
        adapters=sorted(facts.adapters),
        tool_format=chat.tool_format if chat else "",
        reasoning_format=chat.reasoning_format if chat else "",
    )
