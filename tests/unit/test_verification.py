"""Where the verification of a draft stops, whether its rows are sampled lazily or all at once."""

from dataclasses import dataclass, field, replace

import pytest

from tests.support.batch_loops import sequence
from tokenwire_backends.runtime.verification import look_ahead, verify

END, FORBIDDEN, SLOW = 2, 3, 4


@dataclass
class Grammar:
    """A constraint that allows all but one token, and whose mask is late after another."""

    tokens: list = field(default_factory=list)
    waits: int = 0

    def copy(self):
        return replace(self, tokens=self.tokens.copy())

    def allows(self, token):
        return token != FORBIDDEN

    def extend(self, tokens):
        self.tokens += tokens

    def is_ready_for_draft(self):
        self.waits += 1
        return self.tokens[-1] != SLOW


@pytest.mark.parametrize("looked_ahead", [False, True])
@pytest.mark.parametrize(
    ("draft", "answer", "taken"),
    [
        ([], [7], 1),
        ([7, 8], [7, 8, 9], 3),
        ([7, 5, 9], [7, 8, 9, 9], 2),
        ([7, END, 9], [7, END, 9, 9], 2),
        ([7, SLOW, 9], [7, SLOW, 9, 9], 2),
        ([7, FORBIDDEN, 9], [7, 8, 9, 9], 2),
    ],
    ids=["no-draft", "all-match", "mismatch", "ending-id", "late-mask", "forbidden"],
)
def test_no_row_is_read_after_the_last_token_that_is_taken(draft, answer, taken, looked_ahead):
    grammar, read = Grammar(), []
    state = sequence([1], 9, ending_ids=frozenset({END}), constraint=grammar, logprobs=1)
    rows = range(len(list(look_ahead(state.job, draft)) if looked_ahead else answer))

    def sample(row):
        read.append(row)
        return answer[row]

    result = verify(state, draft, rows, sample, lambda *asked: asked, looked_ahead)
    assert read == list(range(taken))
    assert result.token_ids == grammar.tokens == answer[:taken]
    assert result.logprobs == [(row, answer[row], 1) for row in range(taken)]
    assert not (looked_ahead and grammar.waits)


@pytest.mark.parametrize(("rows", "tokens"), [("a", []), ("ab", []), ("abc", [ord("c")])])
def test_the_first_rows_score_the_prompt(rows, tokens):
    state = sequence([5, 6, 7], prompt_logprobs=3, prompt_logprobs_from=1)
    result = verify(state, (), rows, ord, lambda *asked: asked)
    assert result.prompt_logprobs == [("a", 6, 3), ("b", 7, 3)][: len(rows)]
    assert (result.token_ids, result.logprobs) == (tokens, [])
