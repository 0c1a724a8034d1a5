"""Fill one forward pass: the running decodes first, then chunked prefill."""

from collections.abc import Mapping

from tokenwire_backends.runtime.runner import Scheduled, Segment
from tokenwire_backends.runtime.sequence import Sequence
from tokenwire_backends.runtime.sizing import MOST_EXTRA_LOGIT_ROWS

# Prefill may take this share of a full step while decodes, or another tenant, wait for it.
_PREFILL_BESIDE_DECODES = 1 / 4
# A decode with at most this many tokens arrived in the same burst as the waiting prompts, so it
# does not limit their prefill.
_NEW_DECODE_TOKENS = 1


class Batch:
    def __init__(
        self, sequences: list[Sequence], size: int, chunk_ends: Mapping[Sequence, int], speed: float
    ) -> None:
        """Fill a batch from `sequences`, oldest first, each up to its position in `chunk_ends`.

        An engine at a share of its usual `speed` gets less prefill, so that a step takes no longer.
        """
        self.scheduled: list[Scheduled] = []
        self._chunk_ends, self._size = chunk_ends, size
        self._tokens, self._rows_left = 0, MOST_EXTRA_LOGIT_ROWS
        prefills = []
        for sequence in sequences:
            if not sequence.decoding:
                prefills.append(sequence)
                continue
            # A decode has one token to compute, or more after jump-forward decoding, and samples
            # from the last.
            start = sequence.computed
            if tokens := sequence.ids[start : start + size - self._tokens]:
                self._add(sequence, tokens, int(start + len(tokens) > sequence.logits_from))
        if prefills:
            decodes_waiting = any(
                each.sequence.generated > _NEW_DECODE_TOKENS for each in self.scheduled
            )
            is_shared = len({sequence.job.tenant for sequence in sequences}) > 1
            share = speed * (_PREFILL_BESIDE_DECODES if decodes_waiting or is_shared else 1)
            self._take_prefills(prefills, min(self._tokens + max(int(size * share), 1), size))

    def _take_prefills(self, prefills: list[Sequence], total: int) -> None:
        """Schedule the shortest prefills first. A reserved quarter keeps the oldest moving."""
        oldest = prefills[0]
        kept = min(oldest.pending, (total - self._tokens + 3) // 4)
        for sequence in sorted(prefills, key=lambda sequence: sequence.pending):
            kept = 0 if sequence is oldest else kept
            self._take(sequence, total - self._tokens - kept)

    def _take(self, sequence: Sequence, most: int) -> None:
        start, last_row = sequence.computed, sequence.logits_from + self._rows_left
        end = min(self._chunk_ends.get(sequence, len(sequence.ids)), start + most, last_row + 1)
        if end > start and sequence.images:
            end = self._outside_bidirectional(sequence, end)
        if end > start:
            rows = max(0, end - sequence.logits_from)
            self._add(sequence, sequence.ids[start:end], rows)
            self._rows_left -= max(0, rows - 1)

    def _outside_bidirectional(self, sequence: Sequence, end: int) -> int:
        """Move a chunk's end out of tokens that attend to each other, since they need one pass.

        A chunk that starts with them takes them all, even beyond the share of prefill.
        """
        start = sequence.computed
        for block in (block for image in sequence.images for block in image.bidirectional):
            if block.start < end < block.stop:
                fits = block.start <= start and self._tokens + block.stop - start <= self._size
                return block.stop if fits else block.start
        return end

    def _add(self, sequence: Sequence, tokens: list[int], rows: int) -> None:
        adapter, table = sequence.job.adapter, sequence.block_table
        segment = Segment(sequence.slot, sequence.computed, tokens, rows, adapter, table)
        segment.window_table = sequence.window_table
        if sequence.images:
            segment.place(sequence.images)
        segment.position_shift += sequence.job.first_position
        self.scheduled.append(Scheduled(sequence, segment))
        self._tokens += len(tokens)
