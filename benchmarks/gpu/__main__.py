"""Times and then checks the CUDA back end on one GPU, on random weights of published models' shapes.

python -m benchmarks.gpu              meant for a GPU of 80 GB
python -m benchmarks.gpu --dry-run    the same steps on a tiny shape, in Triton's interpreter

It needs only PyTorch, Triton and Transformers: no network, server or built extension. Each result is a
line of JSON as soon as it is known. A part that fails or hangs is reported, and the rest still run.
The exit code is 1 unless every part ran and passed.
"""

import argparse
import json
import os
import sys
from pathlib import Path

from benchmarks.gpu.supervisor import run_parts

# The functions of timings.py and checks.py. Time on a GPU may run out, so those with one model come first.
PARTS = (
    "eager_speed",
    "decode_speed",
    "prefill_speed",
    "long_context_speed",
    "sampling_speed",
    "host_time",
    "correctness",
    "batch_invariance",
    "graph_replay",
    "expert_speed",
    "self_check",
    "quantized_speed",
    "transformers_speed",
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)")
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--seconds", type=float, default=530, help="stop after this long (default: 530)")
    parser.add_argument("-o", "--output", type=Path, help="also append each result to this file")
    flags = parser.parse_args()
    if unknown := [part for part in flags.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; choose from {', '.join(PARTS)}")
    try:
        output = open(flags.output or os.devnull, "a")  # noqa: SIM115
    except OSError as error:
        parser.error(f"cannot write {flags.output}: {error.strerror}")

    command = [sys.executable, "-m", "benchmarks.gpu.parts", f"--dtype={flags.dtype}"]
    if flags.dry_run:
        command.append("--dry-run")
        os.environ["TRITON_INTERPRET"] = "1"
    passed = True
    with output:
        # No one part may use up the time of the others.
        for result in run_parts(command, flags.parts or PARTS, flags.seconds, part_seconds=flags.seconds / 3):
            for stream in (sys.stdout, output):
                print(json.dumps(result), file=stream, flush=True)
            passed &= result.get("passed", True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
