"""Guess a sequence's next tokens from an earlier place in it that reads the same.

A guess is checked in the forward pass that it joins, so it can cost time but never change a token.
"""

_KEY_LENGTH = 3
# How long a match must be before it is worth a guess. Misses raise the bar, and hits lower it.
_LEAST_MATCH, _FIRST_MATCH, _MOST_MATCH = 4, 6, 96
_GOOD_RUN = 5  # Accepted tokens that pay for a guess.
# The length of a guess, by how many times its match clears the bar.
_GUESS_LENGTHS = {8: 31, 2: 15, 1: 7}


class Drafter:
    def __init__(self, ids: list[int]) -> None:
        """`ids` is the sequence's own list, which grows."""
        self._ids = ids
        self._seen = len(ids) - 1
        keys = zip(*(ids[offset:] for offset in range(_KEY_LENGTH)), strict=False)
        # Where the token after each key is. The last key has none yet.
        self._after = dict(zip(keys, range(_KEY_LENGTH, len(ids)), strict=False))
        self._source = 0  # Where the guess for the next token is, if `_match` is not 0.
        self._match = 0
        self._bar = _FIRST_MATCH

    def guess(self, limit: int) -> list[int]:
        while self._seen < len(self._ids):
            self._follow(self._seen)
            self._seen += 1
        cleared = self._match // self._bar
        length = next((length for times, length in _GUESS_LENGTHS.items() if cleared >= times), 0)
        return self._ids[self._source : self._source + min(length, limit)]

    def learn(self, guessed: int, accepted: int) -> None:
        if accepted >= min(guessed, _GOOD_RUN):
            self._bar = max(self._bar * 2 // 3, _LEAST_MATCH)
        else:
            self._bar = min(self._bar * 2, _MOST_MATCH)

    def _follow(self, place: int) -> None:
        ids, end = self._ids, place + 1
        key = tuple(ids[max(end - _KEY_LENGTH, 0) : end])
        if self._match and ids[self._source] == ids[place]:
            self._source += 1
            self._match += 1
        elif source := self._after.get(key, 0):
            self._source, self._match = source, _KEY_LENGTH
            longest = min(source, _MOST_MATCH)
            while (
                self._match < longest and ids[source - self._match - 1] == ids[place - self._match]
            ):
                self._match += 1
        else:
            self._match = 0
        self._after[key] = end
