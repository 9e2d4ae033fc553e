"""The CPUs that the kernels are compiled for."""

from dataclasses import dataclass, replace

from llvmlite import binding as llvm

from cleave.errors import StartupError


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    cpu: str
    needs: tuple[str, ...]
    lanes: int  # floats in a register
    accumulators: int  # registers that a tile may fill with sums
    tile_rows: int
    dot: str = ""  # the feature that adds four products of bytes to each lane in one instruction


AVX512 = Target("avx512", "x86_64", "x86-64-v4", ("avx512f", "avx512bw", "avx512dq", "avx512vl"), 16, 24, 12)
AVX2 = Target("avx2", "x86_64", "x86-64-v3", ("avx2", "fma", "f16c", "bmi2"), 8, 12, 6)
NEON = Target("neon", "aarch64", "generic", (), 4, 24, 6)
TARGETS = {
    target.name: target
    for plain, dot in ((AVX512, "avx512vnni"), (AVX2, "avxvnni"), (NEON, "dotprod"))
    for target in (replace(plain, name=f"{plain.name}-dot", needs=(*plain.needs, dot), dot=dot), plain)
}


def host_architecture() -> str:
    name: str = llvm.get_process_triple().partition("-")[0]
    return "aarch64" if name == "arm64" else name


def host_targets() -> list[Target]:
    """The targets that this CPU runs, the fastest first."""
    targets = [
        target
        for target in TARGETS.values()
        if target.architecture == host_architecture()
        and all(llvm.get_host_cpu_features().get(feature) for feature in target.needs)
    ]
    if not targets:
        raise StartupError("The tuned kernels need a CPU with AVX2 or NEON. Pass --ops reference to run without them.")
    return targets
