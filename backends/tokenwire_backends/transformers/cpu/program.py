"""Turn a traced graph into stages: generate its row functions, and lay out its buffers."""

import ctypes
import math
from collections import defaultdict
from dataclasses import dataclass

import torch

from tokenwire_backends.transformers.cpu import library as native
from tokenwire_backends.transformers.cpu.attention import NativeKvPool
from tokenwire_backends.transformers.cpu.codegen import function_body
from tokenwire_backends.transformers.cpu.graph import (
    AttentionOp,
    Buffer,
    Graph,
    LinearOp,
    RowOp,
    View,
)
from tokenwire_backends.transformers.cpu.library import Library, Rows, Stage

# A larger buffer, such as a row of logits, would not be safe on a thread's stack.
_LARGEST_LOCAL = 2**15


@dataclass(eq=False)
class _RowStage:
    """Consecutive row operators, which become one function."""

    ops: list[RowOp]

    @property
    def inputs(self) -> list[View]:
        return [view for op in self.ops for view in op.inputs]

    @property
    def outputs(self) -> list[View]:
        return [view for op in self.ops for view in op.outputs]


class Program:
    """A compiled step. It does not depend on the size of the batch or of the KV pool."""

    def __init__(self, graph: Graph, library: Library) -> None:
        self.graph, self.library = graph, library
        self.stages: list[_RowStage | LinearOp | AttentionOp] = []
        for op in graph.ops:
            if not isinstance(op, RowOp):
                self.stages.append(op)
            elif self.stages and isinstance(last := self.stages[-1], _RowStage):
                last.ops.append(op)
            else:
                self.stages.append(_RowStage([op]))
        # A lifetime is the first and last stage that use a buffer. The caller uses the graph's
        # inputs before all stages, and its output after them.
        self.lifetimes = {view.buffer: (-1, -1) for view in graph.inputs.values()}
        for index, stage in enumerate(self.stages):
            for view in (*stage.inputs, *stage.outputs):
                self.lifetimes[view.buffer] = self.lifetimes.get(view.buffer, [index])[0], index
        output = graph.output.buffer
        self.lifetimes[output] = self.lifetimes[output][0], len(self.stages)
        self.functions = self._compile_row_stages()

    def operands(self, stage: _RowStage | LinearOp | AttentionOp) -> list[Buffer]:
        """Return the buffers of a stage that need memory outside it."""
        buffers = dict.fromkeys(view.buffer for view in (*stage.inputs, *stage.outputs))
        return [
            each for each in buffers if not (isinstance(stage, _RowStage) and self._local(each))
        ]

    def _local(self, buffer: Buffer) -> bool:
        first, last = self.lifetimes[buffer]
        return first == last and buffer.constant is None and buffer.size <= _LARGEST_LOCAL

    def _compile_row_stages(self) -> dict[_RowStage, ctypes.c_void_p]:
        row_stages = [stage for stage in self.stages if isinstance(stage, _RowStage)]
        bodies = {stage: function_body(stage.ops, self.operands(stage)) for stage in row_stages}
        names = {body: f"rows_{index}" for index, body in enumerate(dict.fromkeys(bodies.values()))}
        source = '#include "rows.h"\n#pragma GCC visibility push(default)\n' + "".join(
            f'extern "C" void {name}(const Rows* operands, int row) {{\n{body}\n}}\n'
            for body, name in names.items()
        )
        handle = self.library.compiler.load(source)
        return {
            stage: ctypes.cast(handle[names[body]], ctypes.c_void_p)
            for stage, body in bodies.items()
        }


class BoundProgram:
    """A program with its KV pool, and with memory for a step of up to `capacity` tokens."""

    def __init__(self, program: Program, pool: NativeKvPool, capacity: int) -> None:
        self._memory = _lay_out(program, capacity)
        self.inputs = {name: self._tensor(view) for name, view in program.graph.inputs.items()}
        self.output = self._tensor(program.graph.output)
        linears = [stage.layers[0] for stage in program.stages if isinstance(stage, LinearOp)]
        row_bytes = max(layer.prepared_row_bytes for layer in linears)
        self._scratch = torch.empty(capacity * row_bytes, dtype=torch.uint8)
        stages: list[Stage] = []
        layers = last_attention = 0
        for stage in program.stages:
            if isinstance(stage, _RowStage):
                rows = [Rows.of(self._memory[buffer]) for buffer in program.operands(stage)]
                arguments = native.RowFunction(program.functions[stage], (Rows * len(rows))(*rows))
                stages.append(Stage(program.library.row_function, arguments))
                continue
            rows = [Rows.of(self._tensor(view)) for view in (*stage.inputs, *stage.outputs)]
            if isinstance(stage, LinearOp):
                outputs = list(zip(stage.layers, rows[1:], strict=True))
                stages += stage.layers[0].stages(rows[0], self._scratch, outputs)
            else:
                stages += pool.stages(pool.layer(layers, stage.example), stage.example, rows)
                layers, last_attention = layers + 1, len(stages) - 1
        # Once the last layer's KV is stored, a token matters only if its logits are wanted.
        stages[last_attention:] = (
            s._replace(logit_rows_only=True) for s in stages[last_attention:]
        )
        self.run = native.Pipeline(program.library, stages).run

    def _tensor(self, view: View) -> torch.Tensor:
        """Return a contiguous view as a matrix with one row for each token."""
        return self._memory[view.buffer][:, view.offset : view.offset + math.prod(view.shape)]


def _lay_out(program: Program, capacity: int) -> dict[Buffer, torch.Tensor]:
    """Give each buffer a row for each token, reusing the memory of buffers no longer needed."""
    inputs = (view.buffer for view in program.graph.inputs.values())
    memory = {buffer: torch.empty(capacity, buffer.size, dtype=torch.float32) for buffer in inputs}
    spare: defaultdict[int, list[torch.Tensor]] = defaultdict(list)
    for index, stage in enumerate(program.stages):
        operands = program.operands(stage)
        for buffer in operands:
            if buffer.constant is not None:
                row = buffer.constant.detach().float().reshape(1, -1).contiguous()
                memory[buffer] = row.expand(capacity, -1)
            elif buffer not in memory:
                reusable = spare[buffer.size]
                memory[buffer] = (
                    reusable.pop()
                    if reusable
                    else torch.empty(capacity, buffer.size, dtype=torch.float32)
                )
        for buffer in operands:
            if buffer.constant is None and program.lifetimes[buffer][1] == index:
                spare[buffer.size].append(memory[buffer])
    return memory
