"""Compiles the kernels, and prints the object file: `python -m cleave.ops.cpu.kernels.build TARGET`."""

import sys

import numba
from llvmlite import binding as llvm

from cleave.ops.cpu.instructions import ENTRY
from cleave.ops.cpu.kernels.threads import enter
from cleave.ops.cpu.kernels.tiles import tiles_module
from cleave.ops.cpu.targets import TARGETS, Target, host_architecture

# No kernel raises. Numba's way of reporting it begins with this call, so ending there drops every use of Python.
NO_PYTHON = """
declare void @llvm.trap()
define void @numba_gil_ensure(ptr %state) {
    call void @llvm.trap()
    unreachable
}
"""


def build(target: Target) -> bytes:
    entry = numba.cfunc("void(int64, int64, int64, int64)", _nrt=False, error_model="numpy")(enter)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    native = target.architecture == host_architecture()
    triple = llvm.get_process_triple() if native else f"{target.architecture}-unknown-linux-gnu"
    features = target.dot and f"+{target.dot}"
    machine = llvm.Target.from_triple(triple).create_target_machine(target.cpu, features, opt=3, jit=True)

    module, tiles, no_python = map(llvm.parse_assembly, (entry.inspect_llvm(), tiles_module(target), NO_PYTHON))
    for part in (module, tiles, no_python):
        part.triple, part.data_layout = triple, str(machine.target_data)
    module.link_in(tiles)
    module.link_in(no_python)
    for value in (*module.functions, *module.global_variables):
        if value.name == entry.native_name:
            value.name = ENTRY
        elif not value.is_declaration:
            value.linkage = "internal"
    module.verify()

    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    code: bytes = machine.emit_object(module)
    return code


if __name__ == "__main__":
    sys.stdout.buffer.write(build(TARGETS[sys.argv[1]]))
