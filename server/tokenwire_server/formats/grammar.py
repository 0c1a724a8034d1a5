"""The grammar of a whole answer: its thinking block, and then its text or its calls."""

from collections.abc import Mapping
from dataclasses import dataclass

from tokenwire_server.formats.lark import ANYTHING, SPACE, Lark, quoted
from tokenwire_server.formats.output import OutputFormat
from tokenwire_server.formats.values.rules import JSON, ValueRules
from tokenwire_server.schemas.graph import Union

_AROUND_JSON = r"/ |(\r?\n){1,2}/?"


@dataclass(frozen=True)
class AnswerGrammar:
    """Each method returns an expression for the part of an answer that follows its thinking."""

    lark: Lark
    output: OutputFormat
    tools: Mapping[str, Union]  # These may be called.

    def only_calls(self, *, one: bool) -> str:
        thinking, calls = self.output.thinking, self.output.calls
        ways = [self._calls(may_be_bare=True, one=one)]
        if calls and calls.bare and calls.opener:  # The model may still write the opener.
            ways.append(self._calls(may_be_bare=False, one=one))
        # Some families start a new line before their thinking, or before the call in its place.
        lead = r"/\n{1,2}/?" if thinking and thinking.may_open and not thinking.text_closers else ""
        return f"{lead} {self._after_thinking(self.lark.one_of(ways))}"

    def json(self, values: Union) -> str:
        """Return an expression for a text of JSON, with a little whitespace around it."""
        thinking = self.output.thinking
        # Whitespace would rule out the call or the thinking that the model meant to follow it.
        is_only_start = not (self.tools or (thinking and thinking.may_open))
        value = ValueRules(self.lark, JSON).of(values)
        return f"{_AROUND_JSON if is_only_start else ''} {value} {_AROUND_JSON}"

    def text_or_calls(self, text: str, *, is_json: bool) -> str:
        # Beside a text, a call needs its opener, or its "{" would commit the lexer to a call.
        calls = [self._calls(may_be_bare=False)] if self.tools else []
        text = f"{self.lark.literal(self._text_openers[0])} {text}"
        return self._after_thinking(self.lark.one_of([text, *calls]), has_exact_gap=not is_json)

    def free_text_and_calls(self) -> str:
        """Allow any text, and follow each thinking block and each call that has its opener."""
        lark, thinking, calls = self.lark, self.output.thinking, self.output.calls
        closers = thinking.text_closers if thinking else ()
        starts = [quoted(thinking.opener.strip())] if thinking and thinking.may_open else []
        opener = ""
        if calls and self.tools:
            opener = calls.opener
            starts += calls.bare_starts([*self.tools])
        text = lark.text_without(opener, *closers)
        if starts:
            alternatives = " | ".join(starts)
            text = lark.terminal(rf"{text} & ~(/\s*/ ({alternatives}) {ANYTHING})")

        closed = [lark.followed_by(text, closer) for closer in closers[:1]]
        if closers:
            # Kimi closes its text and then its message.
            closed[0] += "".join(f" ({lark.literal(closer)})?" for closer in closers[1:])
        bodies = [text, *closed]
        if calls and self.tools:
            rest = calls.rule(lark, self.tools, bare=False, one=False)
            bodies += [f"{lark.followed_by(text, calls.opener)} {rest}"] if calls.opener else []
            if thinking and closers and not thinking.calls_end_text:
                next_message = f"{lark.literal(thinking.gap + calls.opener)} {rest}"
                bodies += [f"{each} {next_message}" for each in closed]
        text_opener = lark.one_of(map(lark.literal, self._text_openers))
        answers = [f"{text_opener} {lark.one_of(bodies)}"]
        if calls and self.tools and (calls.bare or any(self._text_openers)):
            answers.append(self._calls(may_be_bare=True))
        return self._after_thinking(lark.one_of(answers), is_free=True)

    @property
    def _text_openers(self) -> tuple[str, ...]:
        thinking = self.output.thinking
        return (thinking and not thinking.in_text and thinking.text_openers) or ("",)

    def _calls(self, *, may_be_bare: bool, one: bool = False) -> str:
        thinking, calls = self.output.thinking, self.output.calls
        assert calls
        bare = may_be_bare and calls.bare
        lead = (thinking.before_calls if thinking else "") + ("" if bare else calls.opener)
        return f"{self.lark.literal(lead)} {calls.rule(self.lark, self.tools, bare=bare, one=one)}"

    def _after_thinking(
        self, answer: str, *, is_free: bool = False, has_exact_gap: bool = False
    ) -> str:
        """End the block where the text first spells the closer, as the parser does.

        An answer whose text is free may have space before the block, and may end inside it. A text
        that may start with a line break needs the exact gap, or the parser would take that for it.
        """
        lark, thinking, budget = self.lark, self.output.thinking, self.output.max_reasoning_tokens
        if not thinking or thinking.after_block:
            return answer
        text, ending = lark.text_without(thinking.closer), thinking.closer + thinking.gap
        rest = answer
        if thinking.gap.isspace() and not has_exact_gap:
            ending, rest = thinking.closer, rf"/\n{{1,{len(thinking.gap)}}}/? {answer}"
        if budget is None:
            ways = [f"{lark.followed_by(text, ending)} {rest}", *[text] * is_free]
        else:
            thought = lark.rule(text, f"[max_tokens={budget}]") if budget else ""
            ways = [f"{thought} {lark.literal(ending)} {rest}"]
        if not thinking.may_open:
            return lark.one_of(ways)
        opener = lark.literal(thinking.opener)
        opener = lark.followed_by(SPACE, thinking.opener) if is_free else opener
        return lark.one_of([f"{opener} {lark.one_of(ways)}", answer])
