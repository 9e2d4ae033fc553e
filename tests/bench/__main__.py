"""`make bench`: runs every part, or those named in ARGS. Run it on an otherwise idle machine."""

import subprocess
import sys

_QUICK = "--workloads single batch"
PARTS = {
    "cluster": "cluster",
    "peer": "peer",
    "wint8": f"peer --eight-bits {_QUICK}",
    "360m": f"peer --model HuggingFaceTB/SmolLM2-360M-Instruct --rounds 1 --batches 2048 {_QUICK}",
    "3b": "peer --model HuggingFaceTB/SmolLM3-3B --rounds 1 --batches 2048 --workloads single",
    "profile": "token_time",
    **{
        name: name
        for name in (
            "kernels",
            "disaggregation",
            "transports",
            "disk_tier",
            "speculation",
            "constraints",
            "frontend",
            "placement",
            "moving",
            "trace",
            "fairness",
            "detokenizer",
            "limits",
            "loading",
            "run_batch",
            "lora",
        )
    },
}

if unknown := set(sys.argv[1:]) - set(PARTS):
    sys.exit(f"No such part: {', '.join(unknown)}. The parts are {', '.join(PARTS)}.")
failed = []
for part in sys.argv[1:] or PARTS:
    print(f"\n## {part}\n", flush=True)
    module, *arguments = PARTS[part].split()
    if subprocess.run([sys.executable, "-m", f"tests.bench.{module}", *arguments]).returncode:
        failed.append(part)
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
