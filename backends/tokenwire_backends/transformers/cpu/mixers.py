"""Mixers on the compiled kernels, which update the states in place.

The library keeps a mixer's convolution and recurrence in functions of their own, so that a kernel
can replace them. The rest works token by token, and so runs once on the whole packed row.
"""

import inspect
from ctypes import Structure, c_int32
from functools import lru_cache
from types import FunctionType
from typing import Any

import torch
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

from tokenwire_backends.transformers.cpu import library as native
from tokenwire_backends.transformers.cpu.library import Library, Rows, Stage
from tokenwire_backends.transformers.cpu.memory import huge_zeros
from tokenwire_backends.transformers.mixers import Mixer, Step

_CONVOLUTION = "causal_conv1d_forward"
_MAMBA_2 = "mamba2_scan_forward"
_DELTA_RULES = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")


class NativeMixer(Mixer):
    """A mixer that is also the cache of its own code. The kernels set the layout of its states."""

    @staticmethod
    def covers(module: Any, example: Any) -> bool:
        """Return whether each of the module's states belongs to a function that has a kernel."""
        calls = set(inspect.unwrap(type(module).forward).__code__.co_names)
        has_kernel = example.recurrent_states[0] is None or bool(calls & {_MAMBA_2, *_DELTA_RULES})
        return len(example.conv_states) == 1 and _CONVOLUTION in calls and has_kernel

    def __init__(self, module: Any, example: Any, library: Library) -> None:
        super().__init__(example)
        self._module, self._library = module, library
        self.resize(1)
        [conv] = (child for child in module.children() if isinstance(child, torch.nn.Conv1d))
        self._weights = conv.weight.detach()[:, 0].T.float().contiguous()
        self._bias = torch.zeros(conv.out_channels) if conv.bias is None else conv.bias.float()
        # A copy of the function finds the kernels among its globals, and the library is unchanged.
        own = inspect.unwrap(type(module).forward)
        kernels = {_CONVOLUTION: self._convolve, _MAMBA_2: self._mamba_2}
        names = own.__globals__ | kernels | dict.fromkeys(_DELTA_RULES, self._delta_rule)
        self._forward = FunctionType(own.__code__, names, None, own.__defaults__, own.__closure__)

    def resize(self, slots: int) -> None:
        for states in (self.conv_states, self.recurrent_states):
            for index, state in states.items():
                states[index] = huge_zeros(max(slots, 1), *state.shape[1:], dtype=torch.float32)

    def forward(self, hidden_states: torch.Tensor, **_: Any) -> torch.Tensor:
        output: torch.Tensor = self._forward(self._module, hidden_states, cache=self)
        return output

    def get_recurrent_state(self, *_: Any, **__: Any) -> torch.Tensor:
        return self.recurrent_states[0]

    def get_recurrent_states_to_keep(self, _: int) -> int:
        return 0

    def update_recurrent_state(self, *_: Any) -> None:
        """Do nothing, since the kernel has written the state."""

    def _convolve(
        self, _: Any, inputs: torch.Tensor, *__: Any, activation: str | None = None
    ) -> torch.Tensor:
        source = _rows(inputs.mT)
        output = torch.empty_like(source)
        pointers = (each.data_ptr() for each in (self.conv_states[0], self._weights, self._bias))
        taps, channels = self._weights.shape
        arguments = native.Convolution(Rows.of(source), Rows.of(output), *pointers, channels, taps)
        self._run(self._library.convolution, arguments)
        activated: torch.Tensor = ACT2FN[activation](output) if activation else output
        return activated.to(inputs.dtype)[None].mT

    def _delta_rule(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        *,
        g: torch.Tensor,
        beta: torch.Tensor,
        use_qk_l2norm_in_kernel: bool = False,
        **_: Any,
    ) -> tuple[torch.Tensor, None]:
        queries, keys = queries.float(), keys.float()
        if use_qk_l2norm_in_kernel:
            queries, keys = (
                each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
                for each in (queries, keys)
            )
        output = self._recur(queries * keys.shape[-1] ** -0.5, keys, values, g.float().exp(), beta)
        return output.to(values.dtype), None

    def _mamba_2(
        self,
        module: Any,
        inputs: torch.Tensor,
        keys: torch.Tensor,
        queries: torch.Tensor,
        time_steps: torch.Tensor,
        _: Any,
    ) -> torch.Tensor:
        """Run the scan, whose B and C are the keys and queries of linear attention."""
        inputs = inputs.unflatten(-1, (module.num_heads, -1))
        queries, keys = (each.unflatten(-1, (module.n_groups, -1)) for each in (queries, keys))
        steps = softplus(time_steps.float() + module.dt_bias).clamp(*module.time_step_limit)
        decays = (steps * -module.A_log.float().exp()).exp()
        output = self._recur(queries, keys, inputs * steps[..., None], decays)
        return output.addcmul_(inputs, module.D[:, None]).flatten(2)

    def _recur(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        decays: torch.Tensor,
        rates: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Run the recurrence. The first three tensors are [1, token, head, size]."""
        (key_heads, key_size), (heads, value_size) = keys.shape[2:], values.shape[2:]
        states = self.recurrent_states[0]
        if states[0].numel() != heads * key_size * value_size or decays.shape != values.shape[:3]:
            raise NotImplementedError("its recurrent state has an unknown shape")
        given = [_rows(each) for each in (queries, keys, values, decays, rates) if each is not None]
        output = torch.empty(values.shape, dtype=torch.float32)
        rows = [*map(Rows.of, given), Rows()][:5]
        shape = heads, key_heads, key_size, value_size
        arguments = native.Recurrence(*rows, Rows.of(output[0]), states.data_ptr(), *shape)
        self._run(self._library.recurrence, arguments)
        return output

    def _run(self, kernel: int, arguments: Structure) -> None:
        batch = _describe(self.step, len(self.conv_states[0]))
        native.Pipeline(self._library, [Stage(kernel, arguments)]).run(batch)


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    """Return a packed row as a contiguous float32 matrix, with a row for each token."""
    return tensor[0].flatten(1).float().contiguous()


@lru_cache(maxsize=1)
def _describe(step: Step, slot_count: int) -> native.Batch:
    slots = [segment.slot for segment in step.segments]
    # The kernels check no address, and a fault there would end the process.
    if not 0 <= min(slots) <= max(slots) < slot_count:
        raise ValueError("a slot lies outside the pool of states")
    spans: list[int] = []
    tokens = 0
    for index, segment in enumerate(step.segments):
        spans += tokens, len(segment.token_ids), segment.start, index
        tokens += len(segment.token_ids)
    tables = ((c_int32 * len(ints))(*ints) for ints in (spans, slots))
    return native.Batch(tokens, 0, len(slots), *tables)
