"""The child process that runs parts of the GPU benchmark."""

import argparse
import json
import os
import traceback
from typing import NoReturn

import torch

from benchmarks.gpu import checks, timings
from benchmarks.gpu.harness import Harness
from benchmarks.gpu.supervisor import CANNOT_RUN, END_OF_PART


def _fail(problem: str, exit_code: int) -> NoReturn:
    print(json.dumps({"passed": False, "error": problem[:500]}), flush=True)
    # An orderly exit would wait for a device that may never answer.
    os._exit(exit_code)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="+")
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--dtype", required=True)
    flags = parser.parse_args()
    if not (flags.dry_run or torch.cuda.is_available()):
        _fail("there is no GPU here; --dry-run needs none", CANNOT_RUN)
    torch.set_grad_enabled(False)
    harness = Harness(flags.dry_run, flags.dtype)
    for part in flags.parts:
        try:
            for result in (vars(checks) | vars(timings))[part](harness):
                print(json.dumps(result), flush=True)
        except Exception as error:
            traceback.print_exc()
            _fail(f"{type(error).__name__}: {error}", 1)
        print(END_OF_PART, flush=True)


if __name__ == "__main__":
    main()
