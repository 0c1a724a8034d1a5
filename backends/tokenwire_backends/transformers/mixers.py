"""Run a model's recurrent layers on a packed row, from a state for each slot.

A mixer is the part of such a layer that looks at earlier tokens: a short convolution, often
followed by a state-space model or linear attention.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.transformers.adapters import Adapters


def find_mixers(model: Any) -> list[Any]:
    """Return the modules that have both a layer's place in the cache and a convolution."""
    return [
        module
        for module in model.modules()
        if hasattr(module, "layer_idx")
        and any(isinstance(child, torch.nn.Conv1d) for child in module.children())
    ]


class Group(NamedTuple):
    """Segments with one length and one adapter, which a mixer can take as a batch."""

    first: Segment
    slots: torch.Tensor
    rows: torch.Tensor  # These are the tokens' places in the packed row, as [sequence, token].


class Step:
    """The segments of one forward pass, as mixers read them."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self.segments, self._device = segments, device

    @cached_property
    def groups(self) -> list[Group]:
        members: defaultdict[tuple[int, str], list[tuple[Segment, range]]] = defaultdict(list)
        end = 0
        for segment in self.segments:
            start, end = end, end + len(segment.token_ids)
            members[end - start, segment.adapter].append((segment, range(start, end)))
        return [
            Group(
                group[0][0],
                torch.tensor([segment.slot for segment, _ in group], device=self._device),
                torch.tensor([rows for _, rows in group], device=self._device),
            )
            for group in members.values()
        ]


class Mixer(ABC):
    """A mixer with the states of all slots. The first dimension of each state is the slot."""

    step: Step

    def __init__(self, example: Any) -> None:
        """`example` is the mixer's layer in a cache that the library has filled."""
        self.conv_states = _in_use(example.conv_states)
        self.recurrent_states = _in_use(example.recurrent_states)

    @property
    def states(self) -> list[torch.Tensor]:
        return [*self.conv_states.values(), *self.recurrent_states.values()]

    def resize(self, slots: int) -> None:
        for states in (self.conv_states, self.recurrent_states):
            for index, state in states.items():
                states[index] = state.new_empty(slots, *state.shape[1:])

    @abstractmethod
    def forward(self, hidden_states: torch.Tensor, **_: Any) -> torch.Tensor:
        """Take the place of the module's `forward` for the packed row of `step`."""


def _in_use(states: dict[int, torch.Tensor | None]) -> dict[int, torch.Tensor]:
    return {index: state for index, state in states.items() if state is not None}


class TorchMixer(Mixer):
    """A mixer whose own code runs once for each group, so all decodes are one batch."""

    def __init__(self, module: Any, example: Any, adapters: Adapters, chunk: torch.Tensor) -> None:
        """`chunk` is any input of several tokens."""
        super().__init__(example)
        self._forward, self._adapters = module.forward, adapters
        # Mamba drops its state before a chunk, unless it is asked for the state after each token.
        # Rounding would hide that from a comparison of logits in 16 bits.
        self._stepwise = False
        if self.recurrent_states:
            self._stepwise = torch.equal(self._run_from(0, chunk), self._run_from(1, chunk))

    def forward(self, hidden_states: torch.Tensor, **_: Any) -> torch.Tensor:
        output = torch.empty_like(hidden_states)
        for group in self.step.groups:
            with self._adapters.narrowed_to(group.first):
                mixed = self._run(hidden_states[0, group.rows], group.slots)
            output[0, group.rows] = mixed.to(output.dtype)
        return output

    def _run(self, hidden_states: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        cache = _GatheredStates(self, slots, hidden_states.shape[1] if self._stepwise else 0)
        output: torch.Tensor = self._forward(hidden_states, cache=cache)
        cache.write_back()
        return output

    @torch.inference_mode()
    def _run_from(self, recurrent_value: float, chunk: torch.Tensor) -> torch.Tensor:
        for state in self.conv_states.values():
            state.zero_()
        for state in self.recurrent_states.values():
            state.fill_(recurrent_value)
        return self._run(chunk, chunk.new_zeros(1, dtype=torch.long))


class _GatheredStates:
    """The states of some slots, behind the part of the library's `Cache` that mixers use.

    A new sequence starts from zeros, so there is always a previous state.
    """

    def __init__(self, mixer: Mixer, slots: torch.Tensor, states_to_keep: int) -> None:
        self._mixer, self._slots, self._states_to_keep = mixer, slots, states_to_keep
        self._conv, self._recurrent = (
            {index: state.index_select(0, slots) for index, state in states.items()}
            for states in (mixer.conv_states, mixer.recurrent_states)
        )

    def write_back(self) -> None:
        gathered = (*self._conv.values(), *self._recurrent.values())
        for pool, state in zip(self._mixer.states, gathered, strict=True):
            pool.index_copy_(0, self._slots, state.to(pool.dtype))

    def get_conv_state(self, _: int, state_idx: int = 0) -> torch.Tensor:
        return self._conv[state_idx]

    def update_conv_state(
        self, inputs: torch.Tensor, _: int, state_idx: int = 0, **__: Any
    ) -> torch.Tensor:
        """Keep the last of `inputs`, and return them all behind those that were kept before."""
        state = self._conv[state_idx]
        joined = torch.cat([state, inputs], dim=-1)
        self._conv[state_idx] = joined[..., -state.shape[-1] :]
        return joined

    def get_recurrent_state(self, _: int, state_idx: int = 0) -> torch.Tensor:
        return self._recurrent[state_idx]

    def update_recurrent_state(
        self, state: torch.Tensor | list[torch.Tensor], _: int, state_idx: int = 0
    ) -> None:
        self._recurrent[state_idx] = state[-1] if isinstance(state, list) else state

    def get_recurrent_states_to_keep(self, _: int) -> int:
        return self._states_to_keep

    def is_recording_past(self, _: int) -> bool:
        return False

    def increase_count(self, *_: int) -> None:
        """Do nothing, since the segments know their positions."""
