"""Logprobs in the shapes of chats, of completions, and of vLLM's `prompt_logprobs`."""

from collections.abc import Iterator, Sequence

import msgspec

from tokenwire_backends import TokenLogprob, Vocabulary
from tokenwire_server.api.http.replies import Json
from tokenwire_server.core.types import Delta
from tokenwire_server.postprocess.detokenizer import Detokenizer


def for_chat(logprobs: Sequence[TokenLogprob], vocabulary: Vocabulary) -> list[msgspec.Raw]:
    """Each token's entry is encoded at once, since as objects it is ten times as large."""

    def entry(token: int, logprob: float | None) -> Json:
        spelled, piece = spelling(token, vocabulary), vocabulary.pieces[token]
        return {"token": spelled, "logprob": logprob, "bytes": list(piece)}

    def encoded(each: TokenLogprob) -> msgspec.Raw:
        best = [entry(*pair) for pair in _best(each)]
        whole = entry(each.token_id, each.logprob) | {"top_logprobs": best}
        return msgspec.Raw(msgspec.json.encode(whole))

    return list(map(encoded, logprobs))


def for_prompt(logprobs: Sequence[TokenLogprob], vocabulary: Vocabulary) -> list[Json | None]:
    """A token has no rank unless it is among the alternatives."""

    def by_id(each: TokenLogprob) -> Json:
        ranks = {token: rank for rank, token in enumerate(each.best_ids, 1)}
        return {
            str(token): {
                "logprob": logprob,
                "rank": ranks.get(token),
                "decoded_token": spelling(token, vocabulary),
            }
            for token, logprob in ((each.token_id, each.logprob), *_best(each))
        }

    return [None if each.logprob is None else by_id(each) for each in logprobs]


class CompletionLogprobs:
    """It follows one choice, since each token is given with its offset in the text."""

    def __init__(self, vocabulary: Vocabulary, *, echoes: bool, keeps_special: bool) -> None:
        self._vocabulary, self._echoes = vocabulary, echoes
        self._of_prompt = Detokenizer(vocabulary, keep_special_tokens=True)
        self._of_answer = Detokenizer(vocabulary, keep_special_tokens=keeps_special)
        self._echo, self._offset = "", 0

    def feed(self, delta: Delta) -> Json:
        prompt = delta.prompt_logprobs if self._echoes else ()
        self._echo += delta.text if prompt else ""
        offsets = [self._advance(self._echoed(each.token_id)) for each in prompt]
        offsets += [self._advance(self._of_answer.feed(each.token_id)) for each in delta.logprobs]
        entries = (*prompt, *delta.logprobs)
        return {
            "tokens": [spelling(each.token_id, self._vocabulary) for each in entries],
            "token_logprobs": [each.logprob for each in entries],
            "top_logprobs": list(map(self._top, entries)),
            "text_offset": offsets,
        }

    def _echoed(self, token: int) -> str:
        """The echo lacks what the tokenizer added: a BOS, or a space before a word."""
        text = self._of_prompt.feed(token)
        if self._echo.startswith(text, self._offset):
            return text
        return "" if token in self._vocabulary.special_ids else text.removeprefix(" ")

    def _advance(self, text: str) -> int:
        self._offset += len(text)
        return self._offset - len(text)

    def _top(self, entry: TokenLogprob) -> Json | None:
        """The chosen token is always there. Of two that are spelled alike, the likelier stays."""
        if entry.logprob is None:
            return None
        top: Json = {}
        for token, logprob in (*_best(entry), (entry.token_id, entry.logprob)):
            top.setdefault(spelling(token, self._vocabulary), logprob)
        return top


def _best(entry: TokenLogprob) -> Iterator[tuple[int, float]]:
    return zip(entry.best_ids, entry.best_logprobs, strict=True)


def spelling(token: int, vocabulary: Vocabulary) -> str:
    """Part of a character is spelled as escapes, so that different tokens stay apart."""
    return vocabulary.pieces[token].decode(errors="backslashreplace")
