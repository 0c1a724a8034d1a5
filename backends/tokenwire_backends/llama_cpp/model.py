"""A model on llama.cpp for the batch loop: a slot is a sequence id in one unified KV cache."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tokenwire_backends.llama_cpp.batch import entries
from tokenwire_backends.llama_cpp.bindings import Context, Model
from tokenwire_backends.runtime.host_sampling import LogitsModel
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.runtime.sampler import Logits
from tokenwire_backends.runtime.sizing import Sizes

# These keep a cache for each sequence. llama.cpp puts off a copy between two of them until the next
# forward pass, by when the source may have been cleared.
_SEPARATE_CACHES = ("deepseek4", "deepseek41")
# llama.cpp writes this one's recurrent state to the wrong place if a pass holds several sequences.
_UNBATCHED = ("plamo2",)


class LlamaCppModel(LogitsModel):
    shares_blocks = True

    def __init__(
        self,
        model: Model,
        sizes: Sizes,
        loras: Mapping[str, int],
        parameters: Mapping[str, Any],
        *,
        mrope: bool = False,
    ) -> None:
        """With `mrope`, the tokens of an image may share a position."""
        # llama.cpp cuts a sequence by position, so the position of each token is then kept.
        self._positions: defaultdict[int, list[int]] | None = defaultdict(list) if mrope else None
        self._loras = loras
        self._adapter = ""
        self._context = Context(model, **parameters)
        self.sizes, self.ubatch_tokens = sizes, self._context.ubatch_tokens
        self.spare_slots = parameters["n_seq_max"] - sizes.slots
        self.can_truncate = not model.has_recurrent_state
        self._window = model.sliding_window
        self.drops_old_kv = bool(self._window)
        self._separate_caches = model.architecture in _SEPARATE_CACHES
        self._batches = model.architecture not in _UNBATCHED
        # Where it saves memory, llama.cpp gives the sliding-window layers only one window for each
        # slot. It reuses a position there only if one sequence holds it, so none may be shared.
        windows = self._window * parameters["n_seq_max"] + self._context.ubatch_tokens
        self._own_windows = (
            self.drops_old_kv
            and not parameters["swa_full"]
            and windows < self._context.cache_tokens
        )
        self._thread_counts = (parameters["n_threads"], parameters["n_threads_batch"])
        self.threads = max(self._thread_counts)

    def use_threads(self, most: int) -> None:
        self._context.set_threads(*(min(count, most) for count in self._thread_counts))

    def shortest_prefix(self, slot: int) -> int:
        """Return the shortest prefix that can be copied or kept from a slot.

        Even a full-size cache reuses KV positions that have left their sequence's sliding window.
        """
        oldest = self._context.oldest_position(slot) if self._window else 0
        return oldest + self._window if oldest > 0 else 0

    def batch_key(self, adapter: str) -> str:
        return adapter

    def forward(self, segments: Sequence[Segment]) -> Logits:
        if segments[0].adapter != self._adapter:
            self._adapter = segments[0].adapter
            self._context.use_lora(self._loras.get(self._adapter))
        if self._positions is not None:
            for segment in segments:
                self._positions[segment.slot] += (axes[0] for _, axes in entries(segment))
        if any(segment.bidirectional for segment in segments):
            segments = [rest for rest in map(self._run_bidirectional, segments) if rest.token_ids]
        if not segments:
            return np.empty((0, 0), np.float32)
        if self._batches:
            return self._context.process(segments)
        return np.concatenate([self._context.process([segment]).copy() for segment in segments])

    def copy(self, source: int, target: int, length: int) -> None:
        end = self._end_position(source, length)
        if self._positions is not None:
            self._positions[target] = self._positions[source][:length]
        if self._separate_caches:
            self._context.duplicate(source, target, windows_only=False)
            return
        self._context.share(source, target, end if self.can_truncate else None)
        if self._own_windows:
            self._context.duplicate(target, target, windows_only=True)

    def truncate(self, slot: int, length: int) -> None:
        if not self._context.remove_from(slot, self._end_position(slot, length)):
            raise ValueError("a recurrent state cannot be truncated")
        if self._positions is not None:
            del self._positions[slot][length:]

    def free(self, slot: int) -> None:
        self._context.remove_from(slot, 0)
        if self._positions is not None:
            self._positions.pop(slot, None)

    def close(self) -> None:
        self._context.close()

    def _end_position(self, slot: int, length: int) -> int:
        """Return the least position that none of a slot's first `length` tokens has."""
        if self._positions is None or not length:
            return length
        last, *following = self._positions[slot][length - 1 : length + 1]
        if following == [last]:
            raise ValueError("an image cannot be cut")
        return last + 1

    def _run_bidirectional(self, segment: Segment) -> Segment:
        """Run a segment up to the end of its last bidirectional range, and return the rest.

        In llama.cpp a whole pass is causal or not, so each such range needs a pass of its own.
        """

        def part(start: int, stop: int, rows: int = 0) -> Segment:
            ids = segment.token_ids[start - segment.start : stop - segment.start]
            cut = replace(segment, start=start, token_ids=ids, logit_rows=rows)
            cut.place(segment.images)
            cut.position_shift += segment.position_shift
            return cut

        done, end = segment.start, segment.start + len(segment.token_ids)
        for block in (each for each in segment.bidirectional if segment.start < each.stop <= end):
            if done < block.start:
                self._context.process([part(done, block.start)])
            self._context.process_bidirectionally(part(max(done, block.start), done := block.stop))
        return part(done, end, segment.logit_rows)
