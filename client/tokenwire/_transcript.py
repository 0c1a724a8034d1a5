"""Conversations that older services keep as one string."""

import re

from tokenwire._chats import Message

_MARKER = re.compile(r"###[ \t]*(human|ai|system)[ \t]*[:\uff1a]", re.IGNORECASE)


def messages_from_transcript(transcript: str) -> list[Message]:
    """Split `###human: Hi ###ai: Hello ###human: Bye ###ai:` into messages.

    Text before the first marker is the system message. An empty last `###ai:` only asks for the
    answer, so it is dropped. Any other `###` or `human:` stays text.
    """
    opening, *rest = _MARKER.split(transcript.removeprefix("\ufeff"))
    if not rest:
        raise ValueError("the transcript has no ###human: or ###ai: marker")
    messages: list[Message] = []
    if opening.strip():
        messages.append({"role": "system", "content": opening.strip()})
    for speaker, text in zip(rest[::2], rest[1::2], strict=True):
        match speaker.lower():
            case "human":
                messages.append({"role": "user", "content": text.strip()})
            case "ai":
                messages.append({"role": "assistant", "content": text.strip()})
            case _:
                messages.append({"role": "system", "content": text.strip()})
    if messages[-1] == {"role": "assistant", "content": ""}:
        messages.pop()
    return messages
