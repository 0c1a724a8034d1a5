"""Keep a drafting model's own cache in step with the sequences that it drafts for.

It reads only a sequence's latest tokens. That bounds its memory and the time to catch up, and a
longer history would hardly change its guesses.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

from tokenwire_backends.runtime.host_sampling import LogitsModel
from tokenwire_backends.runtime.runner import Scheduled, Segment
from tokenwire_backends.runtime.sampler import Logits
from tokenwire_backends.runtime.sequence import Sequence

# A drafting model has this many slots, with this many tokens each. Drafts seldom pay in a batch
# that is larger.
MAX_SLOTS, MAX_CONTEXT = 8, 1024
_MAX_BACKLOG, _MAX_DRAFT = 384, 12
_FIRST_TOKENS = 8  # A model that loses a text's first tokens has no sink for its attention.


@dataclass(slots=True)
class Track:
    slot: int
    seen: int = 0  # This many of the sequence's ids have been taken in or passed over.
    length: int = 0  # The slot holds this many tokens, and then `guesses` more.
    guesses: int = 0
    backlog: list[int] = field(default_factory=list)


class Reader(ABC):
    name: str

    def __init__(self, model: LogitsModel) -> None:
        self._model, sizes = model, model.sizes
        self._blocks = min(sizes.cache_tokens // sizes.slots, MAX_CONTEXT) // model.block_size
        self._context = min(self._blocks * model.block_size, sizes.context_length)
        self.max_backlog = min(_MAX_BACKLOG, self._context // 2, sizes.batch_tokens)
        self.max_draft_tokens = min(model.max_draft_tokens, _MAX_DRAFT, self._context // 2)
        self._tracks: dict[Sequence, Track] = {}
        self._free_slots = list(reversed(range(sizes.slots)))

    def observe(self, batch: list[Scheduled]) -> None:  # noqa: B027
        """Take note of a forward pass of the model that serves."""

    def follow(self, sequence: Sequence) -> bool:
        """Add the sequence's new tokens to its backlog, and tell whether it can have a draft."""
        if sequence not in self._tracks and self._free_slots:
            self._tracks[sequence] = Track(self._free_slots.pop())
        return bool((track := self._tracks.get(sequence)) and self._take_in(sequence, track))

    def backlog(self, sequence: Sequence) -> int:
        """Return how many tokens must be read before the sequence's first guess."""
        return len(self._tracks[sequence].backlog)

    def read_backlogs(self, sequences: list[Sequence]) -> list[Logits]:
        """Return each sequence's logits for its next token."""
        tracks = [self._tracks[sequence] for sequence in sequences]
        if sum(len(track.backlog) for track in tracks) <= self._model.sizes.batch_tokens:
            return list(self._read(tracks))
        return [self._read([track])[0].copy() for track in tracks]

    def read_guesses(self, tokens: Mapping[Sequence, int]) -> list[Logits]:
        """Return the logits that follow one more guess of each sequence."""
        tracks = [self._tracks[sequence] for sequence in tokens]
        for track, token in zip(tracks, tokens.values(), strict=True):
            track.backlog.append(token)
        return list(self._read(tracks, are_guesses=True))

    def settle(self, sequence: Sequence, right: int) -> None:
        """Take back the guesses that were read, apart from the first `right`."""
        if (track := self._tracks.get(sequence)) and track.guesses:
            # The last id must stay in the backlog, since its logits are needed.
            kept = min(right, track.guesses, len(sequence.ids) - track.seen - 1)
            track.seen += (kept := max(kept, 0))
            track.length, track.guesses = track.length + kept, 0
            self._model.truncate(track.slot, track.length)

    def forget(self, sequence: Sequence) -> None:
        if track := self._tracks.pop(sequence, None):
            self._model.free(track.slot)
            self._free_slots.append(track.slot)

    @abstractmethod
    def _take_in(self, sequence: Sequence, track: Track) -> bool: ...

    @abstractmethod
    def _forward(self, segments: list[Segment]) -> Logits: ...

    def _must_restart(self, track: Track) -> bool:
        """Empty the track's slot if its backlog is too long, or would not fit."""
        room = min(self._context - self.max_draft_tokens - track.length, self.max_backlog)
        if restarts := len(track.backlog) > room:
            self._model.free(track.slot)
            track.length = 0
        return restarts

    def _read(self, tracks: list[Track], *, are_guesses: bool = False) -> Logits:
        segments = []
        for track in tracks:
            table = range(track.slot * self._blocks, (track.slot + 1) * self._blocks)
            start, tokens, track.backlog = track.length + track.guesses, track.backlog, []
            segments.append(segment := Segment(track.slot, start, tokens, 1, block_table=table))
            if are_guesses:
                segment.draft_tokens, track.guesses = 1, track.guesses + 1
            else:
                track.length += len(tokens)
        return self._forward(segments)


class TokenReader(Reader):
    """The reader for a whole language model, which takes the same tokens as the one that serves."""

    name = "model"

    def __init__(self, model: LogitsModel, vocab_size: int) -> None:
        super().__init__(model)
        self._vocab_size = vocab_size

    def _take_in(self, sequence: Sequence, track: Track) -> bool:
        ids = sequence.ids
        track.backlog += ids[max(track.seen, len(ids) - self.max_backlog - 1) :]
        track.seen = len(ids)
        if self._must_restart(track):
            first = min(_FIRST_TOKENS, self.max_backlog // 2)
            track.backlog = ids[:first] + ids[max(len(ids) + first - self.max_backlog, first) :]
        return bool(track.backlog)

    def _forward(self, segments: list[Segment]) -> Logits:
        for segment in segments:  # The model that serves may have a few more tokens.
            segment.token_ids = [
                each if each < self._vocab_size else 0 for each in segment.token_ids
            ]
        return self._model.forward(segments)
