"""Which kernels plan and do each operation.

An operation is one parallel phase. Its planner runs first, on one thread, and gives a count of items. Any thread may
then do any item, and no result depends on which.
"""

from collections.abc import Callable
from typing import Any

from numba.extending import intrinsic

from cleave.ops.cpu import instructions as ops
from cleave.ops.cpu.kernels import attention, elementwise, lora, matmul, moe, rope, rows
from cleave.ops.cpu.kernels.language import FLOATS, I64, INT, WORDS, Pointer

KERNELS: dict[type, tuple[Any, Any]] = {
    ops.Embed: (rows.plan_rows, rows.embed),
    ops.Select: (rows.plan_rows, rows.select),
    ops.Apply: (rows.plan_rows, elementwise.apply),
    ops.Norm: (rows.plan_rows, rows.norm),
    ops.Pack: (matmul.plan_pack, matmul.pack),
    ops.Matmul: (matmul.plan_matmul, matmul.matmul),
    ops.RopeTable: (rows.plan_rows, rope.table),
    ops.WriteKV: (rows.plan_rows, rope.write_kv),
    ops.Attend: (attention.plan_attend, attention.attend),
    ops.Merge: (attention.plan_merge, attention.merge),
    ops.MoeRoute: (rows.plan_rows, moe.route),
    ops.MoeSort: (moe.plan_sort, moe.sort),
    ops.MoeCombine: (rows.plan_rows, moe.combine),
    ops.Shrink: (lora.plan_shrink, lora.shrink),
    ops.Expand: (lora.plan_expand, lora.expand),
    ops.ExpertLora: (lora.plan_experts, lora.update_experts),
}


def _switch(column: int, *parameters: Any) -> Any:
    """Calls the kernel of an instruction's operation with its record."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        end = builder.append_basic_block()
        switch, results = builder.switch(builder.load(values[0]), end), [(I64(0), builder.block)]
        for number, operation in enumerate(ops.OPERATIONS):
            switch.add_case(I64(number), block := builder.append_basic_block())
            builder.position_at_end(block)
            function = KERNELS[operation][column]
            function.compile(parameters)
            compiled = function.overloads[parameters]
            context.add_linking_libs([compiled.library])
            arguments = [builder.gep(values[0], [I64(1)]), *values[1:]]
            result = context.call_internal(builder, compiled.fndesc, compiled.signature, arguments)
            results.append((result if result.type == I64 else I64(0), builder.block))
            builder.branch(end)
        builder.position_at_end(end)
        joined = builder.phi(I64)
        for result, block in results:
            joined.add_incoming(result, block)
        return joined

    return INT(*parameters), lower


plan: Callable[[Pointer, int], int] = intrinsic(lambda _, instruction, threads: _switch(0, WORDS, INT))
work: Callable[[Pointer, int, Pointer], int] = intrinsic(
    lambda _, instruction, item, scratch: _switch(1, WORDS, INT, FLOATS)
)
