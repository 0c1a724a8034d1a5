"""Lay out the input of an embedding model or a reranker with its chat template."""

from collections.abc import Callable, Sequence
from itertools import takewhile

import jinja2

from tokenwire_backends.pooling import InputTemplate
from tokenwire_server.core.errors import CallError, StartupError
from tokenwire_server.preprocess.chat.template import ChatTemplate

# The model's files say whether a content is a list of parts, so the messages reach the template as
# they are, and not in the form that `ChatTemplate` chooses for a chat.
_OWN_MESSAGES = "{% set messages = input_messages %}\n"
# Two texts whose last tokens differ, so that what their inputs share at the end is the template's.
_FILLERS = ("0", "0 1")


class InputRenderer:
    """A text is a user message, a pair is a query and a document, and a prompt is the system's."""

    def __init__(self, name: str, template: InputTemplate, *, pairs: bool) -> None:
        self._files, self._roles = template, ("query", "document") if pairs else ("user",)
        where = f"the chat template of {name}"
        try:
            self._template = ChatTemplate(_OWN_MESSAGES + template.source)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"{where} is not valid ({error.message}); correct it") from error
        if "strftime_now" in self._template.variables:
            hint = "write a fixed date there"
            raise StartupError(f"{where} calls strftime_now, so outputs change by the day; {hint}")
        forms = (False, True) if template.takes_parts is None else (template.takes_parts,)
        for self._takes_parts in forms:
            if not (fault := self._fault()):
                return
        roles = " and ".join(self._roles)
        raise StartupError(f"{where} {fault}; give it one that shows the {roles} messages")

    def render(self, prompt: str, texts: Sequence[str]) -> str:
        turns = [("system", prompt)] if prompt else []
        turns += zip(self._roles, texts, strict=True)
        messages = [
            {
                "role": role,
                "content": [{"type": "text", "text": text}] if self._takes_parts else text,
            }
            for role, text in turns
        ]
        variables = {**self._files.variables, "input_messages": messages}
        opens_answer = self._files.add_generation_prompt
        return self._template.render([], variables, add_generation_prompt=opens_answer)

    def suffix(self, prompt: str, encode: Callable[[str], list[int]]) -> list[int]:
        """Return the tokens that end every input, and that truncation must keep."""
        if not self._files.keeps_suffix:
            return []
        one, other = (encode(self.render(prompt, [text] * len(self._roles))) for text in _FILLERS)
        ends = zip(reversed(one), reversed(other), strict=False)
        return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], ends)][::-1]

    def _fault(self) -> str:
        """Return what is wrong with the template, or an empty string if each text reaches it."""
        texts = [f"The {role} is here" for role in self._roles]
        try:
            rendered = self.render("", texts)
        except CallError as error:
            return f"fails ({error.__cause__})"
        dropped = (
            role for role, text in zip(self._roles, texts, strict=True) if text not in rendered
        )
        return next((f"drops the {role} message" for role in dropped), "")
