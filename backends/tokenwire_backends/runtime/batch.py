"""Fill one forward pass: the running decodes first, then chunked prefill."""

from collections.abc import Mapping

from tokenwire_backends.runtime.runner import Scheduled, Segment
from tokenwire_backends.runtime.sequence import Sequence

# Rows of logits in a step, beyond one for each sequence. A row is as long as the vocabulary.
_PROMPT_LOGIT_ROWS = 63
# The share of a full step that prefill may take while decodes wait for it.
_PREFILL_BESIDE_DECODES = 1 / 4
# Decodes this young are part of the burst that the prompts came in, and do not slow it down.
_JUST_BEGUN = 1


class Batch:
    def __init__(
        self, sequences: list[Sequence], size: int, chunk_ends: Mapping[Sequence, int]
    ) -> None:
        """`sequences` are oldest first. None goes past its position in `chunk_ends`."""
        self.scheduled: list[Scheduled] = []
        self._chunk_ends = chunk_ends
        self._tokens, self._rows_left = 0, _PROMPT_LOGIT_ROWS
        prefills = []
        for sequence in sequences:
            if sequence.decoding:
                self._take(sequence, size - self._tokens)
            else:
                prefills.append(sequence)
        if prefills:
            flowing = any(each.sequence.generated > _JUST_BEGUN for each in self.scheduled)
            share = max(int(size * _PREFILL_BESIDE_DECODES), 1) if flowing else size
            self._take_prefills(prefills, min(self._tokens + share, size))

    def _take_prefills(self, prefills: list[Sequence], total: int) -> None:
        """The shortest go first, and a quarter is kept for the oldest, so that it never starves."""
        oldest = prefills[0]
        kept = min(oldest.pending, (total - self._tokens + 3) // 4)
        for sequence in sorted(prefills, key=lambda sequence: sequence.pending):
            kept = 0 if sequence is oldest else kept
            self._take(sequence, total - self._tokens - kept)

    def _take(self, sequence: Sequence, most: int) -> None:
        start, last_row = sequence.computed, sequence.logits_from + self._rows_left
        end = min(self._chunk_ends.get(sequence, len(sequence.ids)), start + most, last_row + 1)
        if end > start:
            rows = max(0, end - sequence.logits_from)
            tokens, adapter = sequence.ids[start:end], sequence.job.adapter
            segment = Segment(sequence.slot, start, tokens, rows, adapter, sequence.block_table)
            self.scheduled.append(Scheduled(sequence, segment))
            self._tokens += end - start
            self._rows_left -= max(0, rows - 1)
