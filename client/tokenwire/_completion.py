"""A whole answer."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from tokenwire._chats import Message, Schema
from tokenwire._errors import IncompleteAnswer
from tokenwire._joining import Joiner
from tokenwire.v1 import generation_pb2 as pb


@dataclass(frozen=True)
class Completion:
    """What `complete` returns. Its properties are those of the first choice."""

    choices: Sequence[pb.GenerateResponse]
    usage: pb.Usage
    _schema: Schema | None = field(default=None, repr=False)

    @classmethod
    def join(cls, chunks: Iterable[pb.GenerateResponse], json_schema: Schema | None = None) -> Self:
        """From the messages of `generate`: texts, logprobs and tool calls are made whole."""
        joiner = Joiner()
        for chunk in chunks:
            joiner.add(chunk)
        response = joiner.result()
        return cls(response.choices, response.usage, json_schema)

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def token_ids(self) -> list[int]:
        return list(self.choices[0].token_ids)

    @property
    def finish_reason(self) -> pb.FinishReason:
        return self.choices[0].finish_reason

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> list[pb.ToolCall]:
        return list(self.choices[0].tool_calls)

    @property
    def message(self) -> Message:
        """The answer, to append to `messages` for the next turn."""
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
        """The JSON value; an instance, if `json_schema` was a Pydantic model.

        Raises `IncompleteAnswer` unless the model ended the answer itself.
        """
        if self.finish_reason != pb.FINISH_REASON_EOS:
            raise IncompleteAnswer(self.finish_reason, self.text)
        return getattr(self._schema, "model_validate_json", json.loads)(self.text)
