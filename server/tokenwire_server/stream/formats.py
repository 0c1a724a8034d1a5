"""How models mark their thinking and their tool calls, as data."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    gap: str = ""  # Between the closer and the answer.


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """A block is `opener`, `before`, a call, `after`, `closer`.

    A call is `head` with its name for NAME, the arguments, and `tail`.
    """

    opener: str
    closer: str = ""
    before: str = ""
    after: str = ""
    head: str = '{"name": "NAME", "arguments": '
    tail: str = "}"
    between: str | None = ""  # Joins two calls; `None` if the model makes one at a time.
    listed: bool = False  # All calls share one block.
    bare: bool = False  # A call that starts the answer needs no opener.
    inner_markers: tuple[str, ...] = ()

    @property
    def markers(self) -> tuple[str, ...]:
        """What a vocabulary may have as special tokens."""
        return tuple(filter(None, (self.opener, self.closer, *self.inner_markers)))

    @property
    def block_start(self) -> str:
        return ("" if self.bare else self.opener) + self.before

    @property
    def block_end(self) -> str:
        return self.after + self.closer

    @property
    def joint(self) -> str:
        """All that stands between one call and the next."""
        between = "\n" if self.between is None else self.between
        return between if self.listed else self.block_end + between + self.block_start

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        """From each call's name and arguments."""
        written = (self.head.replace("NAME", name) + given + self.tail for name, given in calls)
        return self.block_start + self.joint.join(written) + self.block_end


def markers_of(tools: ToolFormat | None, reasoning: ReasoningFormat | None) -> tuple[str, ...]:
    thinking = (reasoning.opener, reasoning.closer) if reasoning else ()
    return (*(tools.markers if tools else ()), *thinking)


REASONING_FORMATS = {
    "think": ReasoningFormat("<think>", "</think>", gap="\n\n"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "seed": ReasoningFormat("<seed:think>", "</seed:think>"),
}

TOOL_FORMATS = {
    "hermes": ToolFormat(
        opener="<tool_call>", closer="</tool_call>", before="\n", after="\n", between="\n"
    ),
    "smollm2": ToolFormat(
        opener="<tool_call>",
        closer="</tool_call>",
        before="[",
        after="]",
        between=", ",
        listed=True,
    ),
    "mistral": ToolFormat(opener="[TOOL_CALLS]", before="[", after="]", between=", ", listed=True),
    "mistral-args": ToolFormat(
        opener="[TOOL_CALLS]", head="NAME[ARGS]", tail="", inner_markers=("[ARGS]", "[CALL_ID]")
    ),
    "llama3": ToolFormat(
        opener="<|python_tag|>", head='{"name": "NAME", "parameters": ', between=None, bare=True
    ),
}
