"""Draft with a model's own layer for multi-token prediction."""

import logging
from typing import Any

import numpy as np

from tokenwire_backends.interface import Tokenizer
from tokenwire_backends.runtime.costs import StepCosts
from tokenwire_backends.runtime.drafts.model import ModelDrafter
from tokenwire_backends.runtime.drafts.readers import MAX_CONTEXT, MAX_SLOTS, Reader, Track
from tokenwire_backends.runtime.host_sampling import HostSamplingRunner, LogitsModel
from tokenwire_backends.runtime.loop import BatchLoop
from tokenwire_backends.runtime.runner import Scheduled, Segment
from tokenwire_backends.runtime.sampler import Logits
from tokenwire_backends.runtime.sequence import Sequence
from tokenwire_backends.runtime.sizing import Sizes

log = logging.getLogger(__name__)

_SIZES = Sizes(
    context_length=MAX_CONTEXT,
    slots=MAX_SLOTS,
    cache_tokens=MAX_SLOTS * MAX_CONTEXT,
    batch_tokens=64,
)


def use_prediction_layer(
    loop: BatchLoop, target: LogitsModel, layer: Any, tokenizer: Tokenizer
) -> None:
    """Give the layer its memory, time it, and have it draft for `target`."""
    layer.resize(_SIZES)
    costs = StepCosts.measure(HostSamplingRunner(layer), layer.hidden_size)
    vocab_size = len(tokenizer.vocabulary.pieces)
    loop.use_model(
        drafter := ModelDrafter(_HiddenReader(layer, target), costs, loop.costs, vocab_size)
    )
    log.info("a step of the model's prediction layer costs %.2f single steps", drafter.step_cost)


class _HiddenReader(Reader):
    """Each token goes in with the hidden state from which it was sampled.

    A step has such a state only for its rows of logits, so the layer reads the answer alone.
    """

    name = "mtp"

    def __init__(self, layer: LogitsModel, target: LogitsModel) -> None:
        super().__init__(layer)
        self._target = target
        # Each sequence of the last step has its states, and the index of the first one's token.
        self._latest: dict[Sequence, tuple[Logits, int]] = {}
        self._inputs: dict[int, list[Logits]] = {}  # These go with each slot's backlog.
        self._outputs: dict[int, Logits] = {}

    def observe(self, batch: list[Scheduled]) -> None:
        self._latest, row = {}, 0
        for scheduled in batch:
            segment = scheduled.segment
            first = segment.start + len(segment.token_ids) - segment.logit_rows + 1
            rows = self._target.hidden[row : (row := row + segment.logit_rows)]
            self._latest[scheduled.sequence] = rows, first

    def settle(self, sequence: Sequence, right: int) -> None:
        """Even a right guess is read again, with the model's state in the place of the layer's."""
        super().settle(sequence, 0)

    def _take_in(self, sequence: Sequence, track: Track) -> bool:
        if sequence not in self._latest:
            return False
        rows, first = self._latest.pop(sequence)
        # A token that the grammar has forced has no state.
        tokens = sequence.ids[first : sequence.computed + 1]
        inputs = self._inputs[track.slot] if track.backlog else []
        self._inputs[track.slot] = inputs = [*inputs, *rows[: len(tokens)].copy()]
        track.backlog += tokens
        if self._must_restart(track):
            del track.backlog[: -self.max_backlog // 2], inputs[: -self.max_backlog // 2]
        return bool(tokens) and sequence.pending == 1

    def _forward(self, segments: list[Segment]) -> Logits:
        for segment in segments:
            own = [self._outputs[segment.slot]] if segment.draft_tokens else None
            segment.hidden = np.stack(own or self._inputs[segment.slot])
        logits = self._model.forward(segments)
        slots = (segment.slot for segment in segments)
        self._outputs.update(zip(slots, self._model.hidden.copy(), strict=True))
        return logits
