"""A model that says what a test tells it to, under the real batch loop and a real tokenizer."""

import threading
from collections import defaultdict
from contextlib import aclosing

import numpy as np

from tests.support.servers import TIMEOUT
from tokenwire_backends import TOKEN_CAPABILITIES, LoadOptions, ModelInfo
from tokenwire_backends.runtime.costs import StepCosts
from tokenwire_backends.runtime.engine import BatchedBackend, LoadedModel
from tokenwire_backends.runtime.host_sampling import HostSamplingRunner, LogitsModel
from tokenwire_backends.runtime.loop import BatchLoop
from tokenwire_backends.runtime.sizing import Sizes

# The costs are fixed, since no test may depend on a clock. They model a step that is memory-bound
# at first.
COSTS = StepCosts({1: 1, 4: 1.3, 16: 4})


def scripted_info(**overrides):
    info = {
        "context_length": 4096,
        "max_concurrent": 4,
        "end_ids": frozenset(),
        "capabilities": TOKEN_CAPABILITIES,
        "chat_template": None,
        "sampling_defaults": {"temperature": 0},
        "fingerprint": "scripted",
        "revision": "",
        "device": "cpu",
        "quantization": "none",
        "versions": {},
    }
    return ModelInfo(**info | overrides)


class ScriptedRunner(LogitsModel):
    """A runner that holds the loop to the rules of a KV cache with slots.

    `next_token(ids)` is the model.
    """

    def __init__(
        self,
        sizes,
        vocab_size,
        next_token,
        *,
        can_truncate=True,
        shares_blocks=False,
        spare_slots=4,
        window=0,
    ):
        self.sizes, self.can_truncate, self.spare_slots = sizes, can_truncate, spare_slots
        self.shares_blocks, self.drops_old_kv = shares_blocks, bool(window)
        self._window = window  # A slot longer than this cannot go back beyond its last step.
        self._last_starts = {}
        self.slots = defaultdict(list)
        self._positions = defaultdict(list)  # Each token has an object, which slots may share.
        self.batches = []
        self.violations = []
        self.runners_up = []  # These tokens are likelier than the rest.
        self._vocab_size = vocab_size
        self.next_token = next_token
        self._permits = None
        self.blocked = threading.Event()

    def pause(self):
        """Make each later step wait for `allow_step`."""
        self._permits = threading.Semaphore(0)

    def allow_step(self):
        """Let the step that is about to block, or has blocked, run."""
        assert self.blocked.wait(TIMEOUT)
        self.blocked.clear()
        self._permits.release()

    def resume(self):
        permits, self._permits = self._permits, None
        if permits:
            permits.release()

    @property
    def held_tokens(self):
        if self.sizes.cache_tokens > 1000:
            # There are too many tokens to count in each step, so only the longest slot is counted.
            return max(map(len, list(self.slots.values())), default=0)
        return len(
            {position for positions in list(self._positions.values()) for position in positions}
        )

    @property
    def computed_tokens(self):
        return sum(len(segment.token_ids) for batch in self.batches for segment in batch)

    def shortest_prefix(self, slot):
        return self._last_starts[slot] if 0 < self._window < len(self.slots[slot]) else 0

    def batch_key(self, adapter):
        return adapter

    def forward(self, segments):
        self._check(len({segment.adapter for segment in segments}) == 1, "batch key")
        if permits := self._permits:
            self.blocked.set()
            permits.acquire()
        self.batches.append(segments)
        self._check(0 < sum(len(s.token_ids) for s in segments) <= self.sizes.batch_tokens, "step")
        rows = []
        for segment in segments:
            self._check(segment.slot < self.sizes.slots + self.spare_slots, "slot")
            ids = self._write(segment)
            rows += [ids[: len(ids) - back] for back in reversed(range(segment.logit_rows))]
        blocks = -(-self.sizes.cache_tokens // self.block_size)  # A pool has only whole blocks.
        self._check(self.held_tokens <= blocks * self.block_size, "cache")
        logits = np.zeros((len(rows), self._vocab_size), np.float32)
        logits[:, self.runners_up] = 1
        for row, ids in zip(logits, rows, strict=True):
            token = self.next_token(ids)
            if token is None:
                row[:] = np.nan
            else:
                row[token] = 50
        return logits

    def _write(self, segment):
        """Store the segment's tokens, and return all that the cache holds of its sequence."""
        ids = self.slots[segment.slot]
        self._check(segment.start == len(ids), "a slot was reused before it was freed")
        self._last_starts[segment.slot] = segment.start
        ids += segment.token_ids
        self._positions[segment.slot] += [object() for _ in segment.token_ids]
        return ids

    def _check(self, holds, rule):
        # The violation is recorded, because the loop would turn an exception into a failed job.
        if not holds:
            self.violations.append(rule)

    def copy(self, source, target, length):
        self._check(not self.slots[target] and length <= len(self.slots[source]), "copy")
        whole = length == len(self.slots[source])
        self._check(
            whole or (self.can_truncate and length >= self.shortest_prefix(source)), "truncate"
        )
        self.slots[target], self._last_starts[target] = self.slots[source][:length], length
        shared = self._positions[source][:length]
        shares = self.can_truncate or self.shares_blocks
        self._positions[target] = shared if shares else [object() for _ in shared]

    def truncate(self, slot, length):
        self._check(self.can_truncate, "truncate")
        del self.slots[slot][length:], self._positions[slot][length:]

    def free(self, slot):
        self.slots.pop(slot, None)
        self._positions.pop(slot, None)


class PagedScriptedRunner(ScriptedRunner):
    """A runner that reads histories by block table, so a wrong or overwritten block shows."""

    block_size = 4

    def __init__(self, sizes, *arguments):
        blocks = -(-sizes.cache_tokens // self.block_size)
        super().__init__(sizes, *arguments, spare_slots=blocks)
        self._blocks = [[255] * self.block_size for _ in range(blocks)]
        # An entry of this pool has its position too, so that a stale one cannot match by chance.
        window_blocks = -(-sizes.sliding.cache_tokens // self.block_size) if sizes.sliding else 0
        self._window_blocks = [[None] * self.block_size for _ in range(window_blocks)]

    def forward(self, segments):
        # A layer stores the tokens of the whole batch before it attends.
        size = self.block_size
        for segment in segments if self.sizes.sliding else ():
            for position, token in enumerate(segment.token_ids, segment.start):
                block = self._window_blocks[segment.window_table[position // size]]
                block[position % size] = position, token
        return super().forward(segments)

    def _write(self, segment):
        blocks, size = [self._blocks[block] for block in segment.block_table], self.block_size
        for position, token in enumerate(segment.token_ids, segment.start):
            blocks[position // size][position % size] = token
        ids = [token for block in blocks for token in block][: position + 1]
        if sliding := self.sizes.sliding:
            entries = [
                each for block in segment.window_table for each in self._window_blocks[block]
            ]
            seen = slice(max(segment.start - sliding.window + 1, 0), len(ids))
            self._check(entries[seen] == list(enumerate(ids))[seen], "window")
        return ids

    def copy_block(self, source, target, windowed=None):
        self._blocks[target] = list(self._blocks[source])
        if windowed:
            self._window_blocks[windowed[1]] = list(self._window_blocks[windowed[0]])

    copy, truncate, free = LogitsModel.copy, LogitsModel.truncate, LogitsModel.free


class HybridScriptedRunner(PagedScriptedRunner):
    """A paged runner that also has a recurrent state for each slot, which must match its blocks."""

    def __init__(self, sizes, *arguments, spare_slots=4):
        super().__init__(sizes, *arguments)
        self.can_truncate, self.shares_blocks, self.spare_slots = False, True, spare_slots

    def _write(self, segment):
        ids = super()._write(segment)
        self._check(ids == ScriptedRunner._write(self, segment), "state")
        return ids

    copy, truncate, free = ScriptedRunner.copy, ScriptedRunner.truncate, ScriptedRunner.free


class _WatchedBackend(BatchedBackend):
    """A backend that counts the jobs that the server has started and not yet closed."""

    open_jobs, last_job = 0, None

    async def generate(self, job):
        self.open_jobs, self.last_job = self.open_jobs + 1, job
        try:
            async with aclosing(super().generate(job)) as steps:
                async for step in steps:
                    yield step
        finally:
            self.open_jobs -= 1


class ScriptedModel:
    """A model that follows the script for a prompt, and then says `filler` for ever.

    An entry of a script is a token id, an exception to raise, or `None` for logits of NaN.
    """

    def __init__(
        self, tokenizer, *, slots=4, cache_tokens=None, batch_tokens=64, speculation=False, **info
    ):
        """Leave speculation off, so that a test can count on one token from each step."""
        self.tokenizer = tokenizer
        self.filler = tokenizer.encode("a")[-1]
        self._scripts = {}
        info = scripted_info(max_concurrent=slots, **info)
        sizes = Sizes(
            context_length=info.context_length,
            slots=slots,
            cache_tokens=cache_tokens or info.context_length * slots,
            batch_tokens=batch_tokens,
        )
        self.runner = ScriptedRunner(sizes, len(tokenizer.vocabulary.pieces), self._next_token)
        options = LoadOptions(model="", no_speculation=not speculation)
        loop = BatchLoop(HostSamplingRunner(self.runner), options, COSTS)
        self.may_load = threading.Event()  # A test clears it to hold the server in its loading.
        self.may_load.set()
        loaded = LoadedModel(info, tokenizer, loop)
        self.backend = _WatchedBackend(lambda: self.may_load.wait(TIMEOUT) and loaded)

    def script(self, prompt, *parts):
        """Script what follows a text or some ids, and return it. A part is an entry or a text."""
        vocabulary, ids = self.tokenizer.vocabulary, prompt
        if isinstance(prompt, str):
            ids = [vocabulary.bos_id] * vocabulary.adds_bos + self.tokenizer.encode(prompt)
        entries = []
        for part in parts:
            entries += self.tokenizer.encode(part) if isinstance(part, str) else [part]
        self._scripts[tuple(ids)] = entries
        return entries

    def _next_token(self, ids):
        for prompt, entries in self._scripts.items():
            position = len(ids) - len(prompt)
            if tuple(ids[: len(prompt)]) == prompt and position < len(entries):
                if isinstance(entries[position], Exception):
                    raise entries[position]
                return entries[position]
        return self.filler
