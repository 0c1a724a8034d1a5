"""A whole answer."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenwire.v1 import generation_pb2 as pb


@dataclass(frozen=True)
class Completion:
    """What `complete` returns. `text`, `token_ids` and `finish_reason` are the first choice's."""

    choices: Sequence[pb.GenerateResponse]
    usage: pb.Usage

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def token_ids(self) -> list[int]:
        return list(self.choices[0].token_ids)

    @property
    def finish_reason(self) -> pb.FinishReason:
        return self.choices[0].finish_reason
