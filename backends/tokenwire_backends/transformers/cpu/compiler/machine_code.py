"""Optimize LLVM IR into machine code for the chosen instruction set, and load such code."""

import platform
from collections.abc import Mapping
from typing import Any

import llvmlite.binding as llvm

from tokenwire_backends.transformers.cpu.compiler.isa import ISA

# The code is tuned for no one CPU, so machines with the same instruction set can share it.
CPU = "generic"
FEATURES = ",".join(f"+{name}" for name in ISA.features.split())
TARGET = platform.system(), platform.machine(), ISA.name, llvm.llvm_version_info

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()


def _machine() -> Any:
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(CPU, FEATURES, opt=3, jit=True)


def assemble(source: str, exports: Mapping[str, str]) -> bytes:
    """Return an object file with only the functions in `exports`, under the names given there."""
    machine, module = _machine(), llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for symbol in [*module.functions, *module.global_variables]:
        if symbol.name in exports:
            symbol.name = exports[symbol.name]
        elif not symbol.is_declaration:
            symbol.linkage = "internal"
    # Tiles already fill the registers, so more unrolling or vectorizing would only spill them.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


class Library:
    """An object file in executable memory. Its addresses are valid while this object lives."""

    def __init__(self, code: bytes) -> None:
        self._engine = llvm.create_mcjit_compiler(
            llvm.parse_assembly("", llvm.create_context()), _machine()
        )
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))
