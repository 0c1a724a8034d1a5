"""Run a model that cannot be packed, such as one whose attention cannot be replaced.

Sequences take turns within a step, each with the model's own cache, so nothing is ever padded.
"""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.runtime.sizing import Sizes
from tokenwire_backends.transformers.batch import ForwardBatch
from tokenwire_backends.transformers.model import TorchModel
from tokenwire_backends.transformers.paged import Footprint
from tokenwire_backends.transformers.patch.hooks import hooked

# Models use these names for their state, as an argument of `forward` and a field of its result.
_STATE_NAMES = ("cache", "state", "cache_params", "past_key_values")


class SerialModel(TorchModel):
    """A model that runs one sequence at a time. A slot's state includes its KV."""

    can_truncate = False

    def __init__(self, *arguments: Any, token_by_token: bool = False) -> None:
        """Set `token_by_token` if the model heeds its state only for a single token."""
        super().__init__(*arguments)
        self._token_by_token = token_by_token
        self._states: dict[int, Any] = {}
        parameters = inspect.signature(self._model.forward).parameters
        self._state_name = next((name for name in _STATE_NAMES if name in parameters), "")
        self._can_skip_logits = "logits_to_keep" in parameters
        if not self._state_name:
            raise NotImplementedError("it keeps no cache")

    def resize(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self._states.clear()

    def logits(self, segments: Sequence[Segment]) -> torch.Tensor:
        return torch.cat([self._advance(segment) for segment in segments]).float()

    def _advance(self, segment: Segment) -> torch.Tensor:
        parts = [segment]
        if self._token_by_token and segment.images:
            raise NotImplementedError("it takes an image's tokens only one at a time")
        if self._token_by_token and segment.start:
            singles = enumerate(segment.token_ids, segment.start)
            parts = [replace(segment, start=position, token_ids=[id_]) for position, id_ in singles]
        arguments: dict[str, Any] = {}
        if self._can_skip_logits:
            arguments["logits_to_keep"] = max(segment.logit_rows, 1)
        rows = []
        for part in parts:
            state = {self._state_name: self._states.get(segment.slot)}
            self.operators.begin(batch := ForwardBatch([part], self._adapters))
            inputs = batch.inputs(self.operators.device, self._image)
            with hooked(self._model, self.operators, self._adapters.layers, inputs) as columns:
                if part.position_shift <= 0:  # The model then counts its positions by itself.
                    del columns["position_ids"]
                output = self._model(**columns, use_cache=True, **state, **arguments)
            self._states[segment.slot] = next(output[n] for n in _STATE_NAMES if n in output)
            rows.append(output.logits[0])
        logits = torch.cat(rows)
        return logits[len(logits) - segment.logit_rows :]

    @torch.inference_mode()
    def copy(self, source: int, target: int, length: int) -> None:
        self._states[target] = copy.deepcopy(self._states[source])

    def truncate(self, slot: int, length: int) -> None:
        raise ValueError("the model's own cache cannot be truncated")

    def free(self, slot: int) -> None:
        self._states.pop(slot, None)

    def close(self) -> None:
        self._states.clear()

    @torch.inference_mode()
    def memory(self) -> Footprint:
        sizes = []
        for position in range(2):
            self._advance(Segment(0, position, [0], 0))
            # The memo of a deep copy lists each tensor, whatever structure holds it.
            memo: dict[int, Any] = {}
            copy.deepcopy(self._states[0], memo)
            sizes.append(sum(each.nbytes for each in memo.values() if torch.is_tensor(each)))
        self.free(0)
        per_token = sizes[1] - sizes[0]
        return Footprint(max(sizes[0] - per_token, 0), per_token)
