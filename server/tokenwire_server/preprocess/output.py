"""Decide what an answer may hold besides its text, from its request and its rendered prompt."""

import math
from collections.abc import Mapping, Sequence

from tokenwire_backends import Capability, Tokenizer
from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.core.model import ServedModel
from tokenwire_server.core.types import ConstraintSpec, Options, Request, Tool
from tokenwire_server.formats.calls import CallFormat
from tokenwire_server.formats.output import OutputFormat, markers
from tokenwire_server.formats.thinking import ThinkingFormat
from tokenwire_server.preprocess import validation
from tokenwire_server.preprocess.chat.format import ChatFormat
from tokenwire_server.preprocess.json_fields import parse_object
from tokenwire_server.preprocess.prompt import Prompt
from tokenwire_server.preprocess.resume_token import PinnedSettings
from tokenwire_server.schemas.outline import Outline

_LONG_CALL_CHARACTERS = 128
_BUDGET_FIELD = "stopping.max_reasoning_tokens"


class OutputFormats:
    def __init__(self, model: ServedModel, tokenizer: Tokenizer, chat: ChatFormat | None) -> None:
        self._model, self._chat = model, chat
        self._marker_ids = chat.marker_ids(tokenizer) if chat else {}

    def of(
        self, request: Request, options: Options, prompt: Prompt, pinned: PinnedSettings
    ) -> OutputFormat:
        chat, formats, turn_end = request.chat, self._chat, self._model.end_of_turn
        if not (chat and formats and prompt.chat):
            # The grammar of any constraint may end with this token.
            return OutputFormat(end_of_turn=turn_end if request.constraint else None)
        thinking = formats.thinking if Capability.REASONING in pinned.formats else None
        thinking = thinking and thinking.for_chat(chat, prompt.text or "")
        if thinking and thinking.may_open and self._may_be_text(thinking, request.constraint):
            thinking = None
        calls = formats.calls if chat.may_call else None
        used = markers([thinking, calls]) & self._marker_ids.keys()
        marker_ids = {marker: self._marker_ids[marker] for marker in sorted(used)}
        budget = options.stopping.max_reasoning_tokens
        budget = 0 if formats.ignores_thinking_switch(prompt.chat) else budget
        budget = self._budget(budget, thinking, marker_ids)
        if budget is not None and calls:  # Only the end of the turn, or a call, may follow a call.
            validation.check_grammar_decides_end(options.stopping)
        return OutputFormat(
            thinking=thinking,
            calls=calls,
            tools=_outlines(chat.tools, calls) if calls else {},
            marker_ids=marker_ids,
            end_of_turn=None if pinned.is_first_version else turn_end,
            max_reasoning_tokens=budget,
            verbatim=request.constraint is not None,
            calls_in_thinking=not pinned.is_from_earlier_release,
            trims_newlines=not pinned.is_first_version,
            stream_from=math.inf if pinned.is_first_version else _stream_from(request, options),
        )

    def _may_be_text(self, thinking: ThinkingFormat, spec: ConstraintSpec | None) -> bool:
        """Any constraint but JSON could take an opener that is spelled out for its own text."""
        if not spec or any(marker in thinking.opener for marker in self._marker_ids):
            return False
        if spec.choices:
            return any(thinking.opener in value for value in spec.choices.values)
        return spec.json_schema is None

    def _budget(
        self, budget: int | None, thinking: ThinkingFormat | None, marker_ids: Mapping[str, int]
    ) -> int | None:
        if budget is None or not thinking or thinking.after_block:
            return None
        validation.require(Capability.CONSTRAINTS, _BUDGET_FIELD, self._model)
        # llguidance can count the tokens of a text only if a token ends it.
        if budget and not thinking.closer.startswith(tuple(marker_ids)):
            message = f"this model has no token for {thinking.closer}, so it takes only 0"
            raise CallError(Reason.UNSUPPORTED, message, field=_BUDGET_FIELD)
        return budget


def _outlines(tools: Sequence[Tool], calls: CallFormat) -> dict[str, Outline]:
    """Each schema is parsed afresh, since the template's copy has its special text disguised."""
    types = dict.fromkeys((tool.name for tool in tools), Outline())
    for index, tool in enumerate(tools if calls.arguments.needs_types else ()):
        field = f"chat.tools[{index}].parameters_json"
        types[tool.name] = Outline.of(field, parse_object(field, tool.parameters_json or "{}"))
    return types


def _stream_from(request: Request, options: Options) -> float:
    if request.single_call:
        return math.inf
    if options.output.stream_tool_calls is None:
        return _LONG_CALL_CHARACTERS if request.constrained else math.inf
    return 0 if options.output.stream_tool_calls else math.inf
