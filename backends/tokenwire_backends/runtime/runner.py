"""What the batch loop asks of an engine: to run a batch and return the sampled tokens."""

import sys
from collections.abc import Iterator
from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from typing import Protocol

from tokenwire_backends.errors import JobFailed
from tokenwire_backends.interface import TokenLogprob
from tokenwire_backends.runtime.sampler import Logits
from tokenwire_backends.runtime.sequence import PlacedImage, Sequence
from tokenwire_backends.runtime.sizing import Sizes


@dataclass(slots=True)
class Segment:
    """The tokens that one forward pass appends to one sequence."""

    slot: int
    # The first token has this index, which is the number of tokens already in the cache.
    start: int
    token_ids: Items[int]
    logit_rows: int  # This many of the last tokens need their logits.
    # A soft prompt's embeddings replace those of the first positions, whatever ids they hold.
    adapter: str = ""
    block_table: Items[int] = ()  # The table covers the new tokens too.
    # A token in one of these ranges of positions attends to all of it. No segment ends inside one.
    bidirectional: Items[range] = ()
    images: Items[PlacedImage] = ()  # Each of these has at least one token in the segment.
    # The images that end before the segment have moved its positions by this much.
    position_shift: int = 0
    draft_tokens: int = 0  # This many of the last tokens are a draft, which `truncate` may drop.
    # Layers with a sliding window use this table, or `block_table` if it is empty. Its entries from
    # before the window are valid numbers, but their blocks may hold anything.
    window_table: Items[int] = ()
    hidden: Logits | None = None  # A layer for multi-token prediction takes a row with each token.

    def place(self, images: Items[PlacedImage]) -> None:
        """Set the fields above from all the images of the segment's sequence."""
        start, stop = self.start, self.start + len(self.token_ids)
        earlier = (image for image in images if image.tokens.stop <= start)
        self.position_shift = sum(image.encoded.position_shift for image in earlier)
        self.images = [i for i in images if start < i.tokens.stop and i.tokens.start < stop]
        self.bidirectional = [block for image in self.images for block in image.bidirectional]

    def runs(self) -> Iterator[tuple[range, PlacedImage | None, int]]:
        """Cut the segment into text and images. Yield each run's indices, image and position.

        The position is that of a text's first token, or the one from which an image's own count.
        """
        start, stop, shift = self.start, self.start + len(self.token_ids), self.position_shift
        for image in self.images:
            if start < image.tokens.start:
                yield range(start, image.tokens.start), None, start + shift
            shown = range(max(start, image.tokens.start), min(stop, image.tokens.stop))
            yield shown, image, image.position
            start, shift = shown.stop, shift + image.encoded.position_shift
        if start < stop:
            yield range(start, stop), None, start + shift


@dataclass(slots=True)
class Scheduled:
    sequence: Sequence
    segment: Segment

    @property
    def draft(self) -> Items[int]:
        """Return the tokens at the end of the segment that are yet to be verified."""
        return self.segment.token_ids[len(self.segment.token_ids) - self.segment.draft_tokens :]


@dataclass(slots=True)
class Sampled:
    """What a step gave one sequence. A prefill chunk before the last gives no token."""

    # These are the accepted draft tokens and one more. The job's constraint has accepted them all.
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)


class KvStore:
    """An engine's KV memory. `KvCacheManager` decides who holds which part of it.

    A paged engine finds a sequence's KV through its block table, and needs only `copy_block`. An
    engine that keeps its own memory for each slot ignores the table, and needs the other methods.
    """

    block_size = 1
    # The rest describes the slots, and chooses their adapter in `kv_cache/slots.py`.
    # A recurrent state cannot be truncated, and can be copied only whole.
    can_truncate = True
    # A store that cannot truncate sets this if a copy still shares its source's attention KV.
    shares_blocks = False
    # A store sets this if `shortest_prefix` can rise, so that its states are saved.
    drops_old_kv = False
    # Cached prefixes may use this many slots beyond those of the running sequences.
    spare_slots = 0

    @property
    def max_draft_tokens(self) -> int:
        """Return how many draft tokens all slots together may hold until they are truncated."""
        return sys.maxsize if self.can_truncate else 0

    def copy_block(self, source: int, target: int, windowed: tuple[int, int] | None = None) -> None:
        """Overwrite one block with the content of another.

        If the layers with a sliding window have tables of their own, `windowed` is their pair.
        """

    def copy(self, source: int, target: int, length: int) -> None:
        """Give the empty slot `target` the first `length` tokens of the slot `source`."""

    def truncate(self, slot: int, length: int) -> None:
        """Keep only the first `length` tokens of a slot. None of them is a draft any longer."""

    def free(self, slot: int) -> None:
        """Empty a slot."""

    def shortest_prefix(self, slot: int) -> int:
        """Return the least `length` for `copy` or `truncate`, if the engine drops old KV."""
        return 0


class Runner(Protocol):
    """A model runner. Only the engine thread calls it, and never beyond its `sizes`."""

    @property
    def sizes(self) -> Sizes: ...

    @property
    def kv_store(self) -> KvStore: ...

    def batch_key(self, adapter: str) -> str:
        """Return an adapter's batch key. Only segments with equal keys share a forward pass."""

    def run(self, batch: Items[Scheduled]) -> Items[Sampled | JobFailed]:
        """Run one forward pass and sample for each sequence, in order.

        If it raises, what the batch had in the cache is of no use and must be freed.
        """

    def forget(self, sequence: Sequence) -> None:
        """Drop the sampling state of a sequence that has left."""

    def close(self) -> None:
        """Free the model and its cache."""
