"""Turn a traced graph into stages, which native code runs one after another."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tokenwire_backends.transformers.batch import ForwardBatch
from tokenwire_backends.transformers.cpu.batches import describe
from tokenwire_backends.transformers.cpu.compiler.arguments import Arguments, Array, element_type
from tokenwire_backends.transformers.cpu.compiler.jit import COMPILER, Stage
from tokenwire_backends.transformers.cpu.compiler.rows import RowFunction, RowOp, View, compile_rows
from tokenwire_backends.transformers.cpu.compiler.tiles import Rows
from tokenwire_backends.transformers.cpu.graph import Buffer, Graph, KernelOp, Temporaries
from tokenwire_backends.transformers.cpu.memory import aligned
from tokenwire_backends.transformers.cpu.threads import Pipeline


class _Operand(NamedTuple):
    rows: Rows


@dataclass(eq=False)
class _Node:
    """One operator that has kernels, or a run of row operators, which becomes one function."""

    kernel: KernelOp | None
    ops: list[RowOp] = field(default_factory=list)
    buffers: dict[Buffer, None] = field(default_factory=dict)
    operands: list[Buffer] = field(default_factory=list)  # These need memory outside the node.
    entry: int = 0


class Program:
    """A compiled step. Call `bind` before `run`, and again whenever the cache is resized."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self._nodes = graph, list[_Node]()
        # These are the first and the last node that use each buffer. The caller uses the graph's
        # inputs before all nodes, and its output after them.
        self._first = {view.buffer: -1 for view in graph.inputs.values()}
        self._last = dict(self._first)
        for op in graph.ops:
            if isinstance(op, KernelOp) or not self._nodes or self._nodes[-1].kernel:
                self._nodes.append(_Node(op if isinstance(op, KernelOp) else None))
            if isinstance(op, RowOp):
                self._nodes[-1].ops.append(op)
            for buffer, *_ in (*op.inputs, *op.outputs):
                self._nodes[-1].buffers[buffer], self._last[buffer] = None, len(self._nodes) - 1
                self._first.setdefault(buffer, self._last[buffer])
        self._last[graph.output.buffer] = len(self._nodes)
        for node in self._nodes:
            node.operands = [each for each in node.buffers if node.kernel or self._is_shared(each)]
        functions = {node: _function(node) for node in self._nodes if node.ops}
        distinct = tuple(dict.fromkeys(functions.values()))
        library = COMPILER.library(distinct, partial(compile_rows, distinct))
        for node, function in functions.items():
            node.entry = library.address(f"rows_{distinct.index(function)}")

    def bind(self, capacity: int) -> None:
        """Give the program the cache as it is now, and memory for `capacity` tokens."""
        memory, temporaries, stages = self._lay_out(capacity), Temporaries(), list[Stage]()

        def matrix(view: View) -> Array:
            return memory[view.buffer][:, view.offset : view.offset + math.prod(view.shape)]

        last_write, cut = -1, 0
        for index, node in enumerate(self._nodes):
            if op := node.kernel:
                stages += op.build(temporaries, *map(matrix, op.inputs + op.outputs))
                last_write, cut = (index, len(stages)) if op.writes_cache else (last_write, cut)
            else:
                operands = ({"rows": memory[buffer]} for buffer in node.operands)
                stages.append(Stage(node.entry, Arguments(_Operand, *operands)))
        self._whole, self._head, self._tail = map(Pipeline, (stages, stages[:cut], stages[cut:]))
        live = (each for each in memory if self._first[each] <= last_write < self._last[each])
        self._live = [memory[each] for each in live if each.constant is None]
        self._inputs = {name: matrix(view) for name, view in self.graph.inputs.items()}
        self._output = matrix(self.graph.output)

    def run(
        self,
        batch: ForwardBatch,
        overrides: Mapping[str, Array],
        causal_without_window: bool = False,
    ) -> Array:
        """Return the rows of output that the batch wants. They are valid until the next call."""
        for name, column in batch.columns.items():
            self._inputs[name][: batch.rows, 0] = column
        if "hidden" in self._inputs:
            self._inputs["hidden"][: batch.rows] = batch.hidden
        if "given" in self._inputs:
            self._inputs["given"][: batch.rows] = 0
        for name, values in overrides.items():
            self._inputs[name][: batch.rows] = values.reshape(batch.rows, -1)
        wanted = len(batch.wanted)
        (self._whole if wanted == batch.rows else self._head).run(
            describe(batch, causal_without_window)
        )
        # Once the cache is written, a token matters only if its output is wanted.
        if 0 < wanted < batch.rows:
            for matrix in self._live:
                matrix[:wanted] = matrix[batch.wanted]
            self._tail.run(describe(batch.narrowed()))
        return self._output[:wanted]

    def _is_shared(self, buffer: Buffer) -> bool:
        return buffer.constant is not None or self._first[buffer] < self._last[buffer]

    def _lay_out(self, capacity: int) -> dict[Buffer, Array]:
        """Give each buffer a row for each token, reusing the memory of those no longer needed."""
        new = partial(aligned, capacity)
        memory = {view.buffer: new(view.buffer.size) for view in self.graph.inputs.values()}
        spare: defaultdict[int, list[Array]] = defaultdict(list)
        for index, node in enumerate(self._nodes):
            for buffer in node.operands:
                if buffer.constant is not None:
                    memory[buffer] = np.broadcast_to(buffer.constant, (capacity, buffer.size))
                elif buffer not in memory:
                    memory[buffer] = (spare[buffer.size] or [new(buffer.size)]).pop()
            for buffer in node.operands:
                if buffer.constant is None and self._last[buffer] == index:
                    spare[buffer.size].append(memory[buffer])
        return memory


def _function(node: _Node) -> RowFunction:
    buffers = dict.fromkeys([*node.operands, *node.buffers])
    numbers = {buffer: number for number, buffer in enumerate(buffers)}

    def numbered(value: Any) -> Any:
        return View(numbers[value.buffer], *value[1:]) if isinstance(value, View) else value

    ops = (RowOp(name, tuple(map(numbered, given)), numbered(out)) for name, given, out in node.ops)
    constants = (each.constant for each in node.operands)
    names = ("float32" if each is None else element_type(each) for each in constants)
    return RowFunction(tuple(ops), tuple(each.size for each in buffers), tuple(names))
