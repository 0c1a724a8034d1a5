"""Join the messages of a stream into whole choices. The server's `Complete` uses it too."""

from collections import defaultdict

from tokenwire.v1 import generation_pb2 as pb


class Joiner:
    def __init__(self) -> None:
        self._messages: defaultdict[int, list[pb.GenerateResponse]] = defaultdict(list)
        self._of_call = pb.GenerateResponse()

    def add(self, message: pb.GenerateResponse) -> None:
        self._messages[message.index].append(message)
        for name in ("start", "timing", "usage"):
            if message.HasField(name):
                getattr(self._of_call, name).CopyFrom(getattr(message, name))

    def result(self) -> pb.CompleteResponse:
        response = pb.CompleteResponse(usage=self._of_call.usage)
        for _, messages in sorted(self._messages.items()):
            choice = response.choices.add()
            # Merging appends the lists and keeps the last of each other field.
            for message in messages:
                choice.MergeFrom(message)
            for name in ("start", "progress", "tool_calls"):
                choice.ClearField(name)
            choice.MergeFrom(self._of_call)
            choice.text = "".join(message.text for message in messages)
            choice.reasoning = "".join(message.reasoning for message in messages)
            choice.tool_calls.extend(_whole_calls(messages))
        return response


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
    ]
