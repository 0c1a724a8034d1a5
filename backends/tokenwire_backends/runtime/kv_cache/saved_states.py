"""Choose where to save a sequence's state, and which saved states to keep.

A recurrent state or a sliding window cannot go back to an earlier token, and a chat's next prompt
seldom continues the last sequence exactly: templates drop the thinking and the generation prompt
from the history. So copies of a sequence are cached during its prefill, where a later prompt is
likely to diverge from it.
"""

from collections.abc import Iterator
from itertools import islice, pairwise

from tokenwire_backends.runtime.kv_cache.prefixes import Prefix
from tokenwire_backends.runtime.kv_cache.radix_tree import common_prefix
from tokenwire_backends.runtime.sequence import Sequence

# Saving a state may cost a step, so it must gain this many tokens over the one before it. The last
# of a prompt is the likeliest to be used, and needs fewer.
_MIN_GAIN, _MIN_FINAL_GAIN = 64, 16
# A generation prompt or the header of a message is no longer than this.
_MAX_HEADER = 32
# Where no token marks the end of a turn, this many tokens are taken to be the header.
_USUAL_HEADER = 8
# A question about a long document is taken to be no longer than this.
_USUAL_QUESTION = 128


def plan(sequence: Sequence, *, saved: int, branch: int, batch_tokens: int) -> list[int]:
    """Return the positions at which a sequence that starts now should save its state.

    It starts from a state of `saved` tokens, and has `branch` in common with another prompt.
    """
    ids, start = sequence.ids, sequence.computed
    final = _final(sequence)
    ending_ids = sequence.job.ending_ids
    candidates = (
        # The first turn is the system prompt, which other conversations will share.
        next((index + 1 for index in range(final) if ids[index] in ending_ids), 0),
        branch if branch == start else _before_header(sequence, branch),
        # A prefill that runs alone ends a chunk here anyway.
        start + (final - _USUAL_QUESTION - start) // batch_tokens * batch_tokens,
    )
    positions = [saved]
    for position in sorted(candidates):
        if max(start, positions[-1] + _MIN_GAIN) <= position < final:
            positions.append(position)
    if final >= max(start, positions[-1] + _MIN_FINAL_GAIN):
        positions.append(final)
    return positions[1:]


def superseded(earlier: list[Prefix], length: int) -> Iterator[Prefix]:
    """Yield the `earlier` prefixes of a conversation that a state at `length` makes needless.

    Those that remain lie further apart the older they are. So their number is logarithmic, and
    when the history changes, as it does after a tool loop, no more is recomputed before the change
    than after it.
    """
    yield from (prefix for prefix in earlier if not prefix.is_stable)
    chain = sorted((each for each in earlier if each.is_stable), key=lambda each: each.computed)
    kept = 0
    for prefix, following in pairwise(chain):
        # The oldest, and any that several prompts started from, serve other conversations too.
        shared = not kept or prefix.hits > 1
        if shared or following.computed - kept > length - following.computed:
            kept = prefix.computed
        else:
            yield prefix


def _final(sequence: Sequence) -> int:
    """Return how much of the prompt the next turn of its conversation will repeat.

    That is all its turns, and as much of the generation prompt as the history shows of the last
    answer's.
    """
    ids, last, ending_ids = sequence.ids, sequence.answer_start - 1, sequence.job.ending_ids
    end = _before_header(sequence, last)
    if end < 1 or ids[end - 1] not in ending_ids:
        return end
    turns = (start for start in range(end - 1, 0, -1) if ids[start - 1] in ending_ids)
    header = ids[end:last]
    earlier = (ids[start : start + len(header)] for start in islice(turns, 2))
    return end + max((common_prefix(header, each, len(header)) for each in earlier), default=0)


def _before_header(sequence: Sequence, position: int) -> int:
    """Return the end of the turn that closes just before `position`, or else an estimate of it."""
    ends = range(position, max(position - _MAX_HEADER, 0), -1)
    marked = (end for end in ends if sequence.ids[end - 1] in sequence.job.ending_ids)
    return next(marked, position - _USUAL_HEADER)
