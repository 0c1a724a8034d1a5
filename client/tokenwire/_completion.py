"""A whole answer."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, cast

from tokenwire._chats import Message, Schema
from tokenwire._errors import IncompleteAnswer
from tokenwire.v1 import generation_pb2 as pb


class _NamedFinishReason(int):
    """A number that prints as its name, unless it comes from a newer server."""

    def __repr__(self) -> str:
        known = self in pb.FinishReason.values()
        return pb.FinishReason.Name(self) if known else super().__repr__()


@dataclass(frozen=True)
class Completion:
    """The result of `complete`. Its properties are those of the first choice."""

    choices: Sequence[pb.GenerateResponse]
    usage: pb.Usage
    _schema: Schema | None = field(default=None, repr=False)

    @classmethod
    def join(cls, chunks: Iterable[pb.GenerateResponse], json_schema: Schema | None = None) -> Self:
        """Join the messages of `generate`, so that texts, logprobs and tool calls are whole."""
        by_choice: defaultdict[int, list[pb.GenerateResponse]] = defaultdict(list)
        of_call = pb.GenerateResponse()
        for chunk in chunks:
            by_choice[chunk.index].append(chunk)
            for name in ("start", "timing", "usage"):
                if chunk.HasField(name):
                    getattr(of_call, name).CopyFrom(getattr(chunk, name))
        response = pb.CompleteResponse(usage=of_call.usage)
        for _, messages in sorted(by_choice.items()):
            _join_into(response.choices.add(), messages, of_call)
        return cls(response.choices, response.usage, json_schema)

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def token_ids(self) -> list[int]:
        return list(self.choices[0].token_ids)

    @property
    def finish_reason(self) -> pb.FinishReason:
        return cast("pb.FinishReason", _NamedFinishReason(self.choices[0].finish_reason))

    @property
    def logprobs(self) -> list[pb.Logprob]:
        return list(self.choices[0].logprobs)

    @property
    def prompt_logprobs(self) -> list[pb.Logprob]:
        return list(self.choices[0].prompt_logprobs)

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> list[pb.ToolCall]:
        return list(self.choices[0].tool_calls)

    @property
    def message(self) -> Message:
        """Return the answer as a message, to append to `messages` for the next turn."""
        message: Message = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning"] = self.reasoning
        if calls := self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "name": call.name, "arguments": call.arguments} for call in calls
            ]
        return message

    @property
    def parsed(self) -> Any:
        """Return the JSON value, or an instance if `json_schema` was a Pydantic model.

        Raise `IncompleteAnswer` unless the model ended the answer itself.
        """
        if self.finish_reason != pb.FINISH_REASON_EOS:
            raise IncompleteAnswer(self.finish_reason, self.text)
        return getattr(self._schema, "model_validate_json", json.loads)(self.text)


def _join_into(
    choice: pb.GenerateResponse, messages: list[pb.GenerateResponse], of_call: pb.GenerateResponse
) -> None:
    # Merging appends the lists and keeps the last of each other field.
    for message in messages:
        choice.MergeFrom(message)
    for name in ("start", "progress", "tool_calls"):
        choice.ClearField(name)
    choice.MergeFrom(of_call)
    choice.text = "".join(message.text for message in messages)
    choice.reasoning = "".join(message.reasoning for message in messages)
    choice.tool_calls.extend(_whole_calls(messages))


def _whole_calls(messages: list[pb.GenerateResponse]) -> list[pb.ToolCall]:
    deltas: defaultdict[int, list[pb.ToolCall]] = defaultdict(list)
    for message in messages:
        for delta in message.tool_calls:
            deltas[delta.index].append(delta)
    return [
        pb.ToolCall(
            index=index,
            id=parts[0].id,
            name=parts[0].name,
            arguments="".join(part.arguments for part in parts),
        )
        for index, parts in sorted(deltas.items())
        if not parts[-1].withdrawn
    ]
