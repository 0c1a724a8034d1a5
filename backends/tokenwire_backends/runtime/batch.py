"""Fill one forward pass: running answers first, then pieces of prompts, or else guesses."""

from collections.abc import Callable, Mapping

from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.runtime.sequence import Sequence

# Rows of logits in a step, beyond one for each sequence. A row is as long as the vocabulary.
_SCORED_ROWS = 63
# Each of these is a share of a full step. Running answers wait for all that is in theirs.
_PROMPTS_BESIDE_ANSWERS = 1 / 4
_STEP_WITH_GUESSES = 1 / 16
# In a fuller step, a token that is guessed costs about as much as one that is not.
_FULLEST_STEP_TO_GUESS_IN = 1 / 256
# Answers this young are part of the burst that the prompts came in, and do not slow it down.
_JUST_BEGUN = 1


class Batch:
    def __init__(
        self, sequences: list[Sequence], size: int, pauses: Mapping[Sequence, int]
    ) -> None:
        """`sequences` are oldest first. None goes past its place in `pauses`."""
        self.segments: dict[Sequence, Segment] = {}
        self.drafts: dict[Sequence, list[int]] = {}
        self._size, self._pauses = size, pauses
        self._tokens, self._rows_left = 0, _SCORED_ROWS
        prompts = []
        for sequence in sequences:
            if sequence.decoding:
                self._take(sequence, size - self._tokens)
            else:
                prompts.append(sequence)
        self._may_guess = not prompts and len(self.segments) <= size * _FULLEST_STEP_TO_GUESS_IN
        if prompts:
            flowing = any(sequence.generated > _JUST_BEGUN for sequence in self.segments)
            share = max(int(size * _PROMPTS_BESIDE_ANSWERS), 1) if flowing else size
            self._take_prompts(prompts, min(self._tokens + share, size))

    def add_guesses(self, make_room: Callable[[int], bool]) -> None:
        guessed = 0
        for sequence, segment in self.segments.items() if self._may_guess else ():
            room = int(self._size * _STEP_WITH_GUESSES) - self._tokens - guessed
            if room <= 0:
                return
            draft = sequence.drafter.guess(
                min(room, sequence.job.max_tokens - sequence.generated - 1)
            )
            if draft and make_room(guessed + len(draft)):
                self.drafts[sequence] = draft
                segment.token_ids = [*segment.token_ids, *draft]
                segment.logit_rows += len(draft)
                guessed += len(draft)

    def _take_prompts(self, prompts: list[Sequence], total: int) -> None:
        """The shortest go first, and a quarter is kept for the oldest, so that it never starves."""
        oldest = prompts[0]
        kept = min(oldest.pending, (total - self._tokens + 3) // 4)
        for sequence in sorted(prompts, key=lambda sequence: sequence.pending):
            kept = 0 if sequence is oldest else kept
            self._take(sequence, total - self._tokens - kept)

    def _take(self, sequence: Sequence, most: int) -> None:
        start, last_row = sequence.computed, sequence.first_row + self._rows_left
        end = min(self._pauses.get(sequence, len(sequence.ids)), start + most, last_row + 1)
        if end > start:
            rows = max(0, end - sequence.first_row)
            tokens = sequence.ids[start:end]
            self.segments[sequence] = Segment(
                sequence.slot, start, tokens, rows, sequence.job.adapter
            )
            self._tokens += end - start
            self._rows_left -= max(0, rows - 1)
