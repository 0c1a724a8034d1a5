"""How a family of models sets its reasoning apart from its answer."""

from dataclasses import dataclass, replace
from typing import Self

from tokenwire_server.core.types import Chat


@dataclass(frozen=True)
class ThinkingFormat:
    """A block between two markers at the start of an answer.

    Some families write an answer as several messages. Each then ends with one of `text_closers`
    and the gap, and may be another block, a call or a text.
    """

    opener: str
    closer: str
    gap: str = ""  # It stands between the closer and what follows.
    text_openers: tuple[str, ...] = ()  # The first is that of a final answer.
    text_closers: tuple[str, ...] = ()
    calls_end_text: bool = False  # Calls follow a text's opener even if there is no text.
    # These tell where the prompt has left off.
    in_block: bool = False
    after_block: bool = False
    in_text: bool = False

    @property
    def literals(self) -> tuple[str, ...]:
        """These texts hold all the markers."""
        return self.opener, self.closer, self.gap, *self.text_openers, *self.text_closers

    @property
    def may_open(self) -> bool:
        return not (self.in_block or self.after_block)

    @property
    def before_calls(self) -> str:
        """Return what takes an answer that has no text from its thinking to its calls."""
        if self.calls_end_text:
            return "" if self.in_text else self.text_openers[0]
        return self.text_closers[0] + self.gap if self.in_text and self.text_openers else ""

    def for_chat(self, chat: Chat, prompt: str) -> Self | None:
        """Return the format as it applies to the answer to a rendered chat, if it does."""
        opener, end = self.opener.strip(), prompt.rstrip()
        begun = chat.messages[-1].content.strip() if chat.continue_final_message else ""
        is_open = begun.startswith(opener) and self.closer not in begun
        if is_open or (not begun and end.endswith(opener)):
            return replace(self, in_block=True)
        in_text = bool(begun) or end.endswith(self.text_openers)
        if not (in_text or end.endswith(self.closer)):
            return self
        return replace(self, after_block=True, in_text=in_text) if self.text_closers else None
