"""A job's state inside the batch loop, as plain data."""

from array import array
from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias

from tokenwire_backends.interface import Job, Step, TokenLogprob

# A partition is an adapter and a cache salt. Sequences share KV and draft tokens only within one.
Partition: TypeAlias = tuple[str, str]
# Each step copies every table for the kernels, which for an array is one `memcpy`.
BlockTable: TypeAlias = "array[int]"
NO_SLOT = -1


@dataclass(frozen=True, slots=True)
class EncodedImage:
    """What an encoder makes of an image's span. Its indices count from the start of the span."""

    features: Any  # Only the engine that made these can read them.
    nbytes: int
    # This is M-RoPE's position delta: an image then takes fewer positions than it has tokens.
    position_shift: int = 0
    bidirectional: Items[range] = ()  # A token in one of these ranges attends to all of it.


class PlacedImage(NamedTuple):
    tokens: range  # These are its indices in the sequence.
    position: int  # Its own positions count from this one.
    encoded: EncodedImage

    @property
    def bidirectional(self) -> list[range]:
        return [self.tokens[block.start : block.stop] for block in self.encoded.bidirectional]


@dataclass(eq=False, slots=True, kw_only=True)
class KvHolder:
    """A sequence or a cached prefix, and where the engine has its first `computed` tokens."""

    computed: int = 0
    slot: int = NO_SLOT
    block_table: BlockTable = field(default_factory=partial(array, "i"))
    # Layers with a sliding window have this table. Its blocks before `window_start` were freed.
    window_table: BlockTable = field(default_factory=partial(array, "i"))
    window_start: int = 0

    def take_over(self, other: "KvHolder") -> None:
        self.computed, self.slot, self.block_table = other.computed, other.slot, other.block_table
        self.window_table, self.window_start = other.window_table, other.window_start


@dataclass(eq=False, slots=True)
class Sequence(KvHolder):
    """A job's state, which the engine thread owns. The KV cache holds `ids[:computed]`."""

    job: Job
    partition: Partition
    # The ids are placeholders for a soft prompt, then the prompt, then the answer so far.
    ids: list[int]
    # The prefix cache compares these. They are `ids`, but that each image starts with its hash.
    keys: list[int]
    answer_start: int
    reported: int  # The caller knows this many of `ids`.
    # Logits are still needed from this position on. It is the last one, unless the job wants prompt
    # logprobs.
    logits_from: int
    images: Items[PlacedImage] = ()
    most_computed: int = 0  # This exceeds `computed` after a preemption.
    cached_tokens: int | None = None  # The count is known once the sequence has first run.
    # Its state is yet to be saved at these positions, and was last saved at that one.
    save_points: list[int] = field(default_factory=list)
    last_saved: int = 0
    # In decode, the cache holds all but the tokens that the last step added.
    decoding: bool = False
    finished: bool = False
    # An isolated sequence was in a batch that failed, and has yet to succeed alone.
    isolated: bool = False
    awaits_mask: bool = False  # It sits out each step until its grammar worker has answered.

    @classmethod
    def of(cls, job: Job, encoded: Items[EncodedImage] = ()) -> Self:
        ids = [*[0] * job.soft_tokens, *job.prompt_ids, *job.resumed_ids]
        keys, images, shift = ids.copy() if encoded else ids, [], 0
        for span, image in zip(job.images, encoded, strict=True):
            start = job.soft_tokens + span.start
            keys[start] = ~int.from_bytes(span.file.digest)  # No token has a negative id.
            images.append(PlacedImage(range(start, start + span.length), start + shift, image))
            shift += image.position_shift
        first_scored = job.soft_tokens + job.prompt_logprobs_from
        return cls(
            job=job,
            partition=(job.adapter, job.cache_salt),
            ids=ids,
            keys=keys,
            images=images,
            answer_start=job.soft_tokens + len(job.prompt_ids),
            reported=len(ids),
            logits_from=(len(ids) if job.prompt_logprobs is None else first_scored) - 1,
        )

    @property
    def generated(self) -> int:
        return len(self.ids) - self.answer_start

    @property
    def pending(self) -> int:
        """Return how many tokens must be computed before the next can be sampled."""
        return len(self.ids) - self.computed

    @property
    def prefilled(self) -> int:
        """Return how many tokens of the caller's prompt have been computed."""
        return max(0, min(self.computed, self.answer_start) - self.job.soft_tokens)

    def would_finish(self, token: int) -> bool:
        job = self.job
        return token in job.ending_ids or len(self.ids) + 1 >= self.answer_start + job.max_tokens

    def append(self, token: int) -> None:
        self.finished = self.would_finish(token)
        self.ids.append(token)
        if self.keys is not self.ids:
            self.keys.append(token)
        self.logits_from += 1

    def report(
        self, logprobs: Items[TokenLogprob], prompt_logprobs: Items[TokenLogprob] = ()
    ) -> Step:
        """Return the tokens that the caller does not know yet."""
        tokens, self.reported = self.ids[self.reported :], len(self.ids)
        return Step(tokens, 0, self.cached_tokens or 0, logprobs, prompt_logprobs)
