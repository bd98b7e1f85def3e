"""The real worker on the CPU kernels, with a fault that a test turns on by creating a file.

A file called KIND-PHASE-RANK, such as slow-sample-0, holds that rank in that phase for as long as it exists.
"""

import argparse
import ctypes
import os
import time
from pathlib import Path

from gpu_workers import service
from gpu_workers.backends.cpu.backend import CpuExecutor
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.distributed.launch import add_rank_flags, launch_ranks
from gpu_workers.sampling.interface import SamplerInput
from tests.support import step_gate
from tokenline.runtime.stage import run_stage

_sample = CpuExecutor.sample


def _work_slowly(executor):
    _sample(executor, [SamplerInput(row=0, temperature=0.0, uniform=0.5)])
    time.sleep(0.05)


_FAULTS = {
    "slow": _work_slowly,
    "stuck": lambda executor: time.sleep(0.05),
    # Unlike CDLL, PyDLL keeps the GIL.
    "gil": lambda executor: ctypes.PyDLL(None).sleep(5),
}


def _add_faults(phase, folder, rank):
    method = getattr(CpuExecutor, phase)

    def with_faults(executor, argument):
        for kind, fault in _FAULTS.items():
            switch = folder / f"{kind}-{phase}-{rank}"
            while switch.exists():
                switch.with_suffix(".reached").touch()
                fault(executor)
                if kind == "gil":
                    switch.unlink()
        return method(executor, argument)

    setattr(CpuExecutor, phase, with_faults)


def main(stage):
    rank_info = launch_ranks(stage.settings, stage.flags)
    folder = Path(os.environ[step_gate.VARIABLE]).parent
    if (folder / "no-shared-memory").exists():
        TensorParallelGroup.share_memory = lambda *_: None
    for phase in ("forward", "sample"):
        _add_faults(phase, folder, rank_info.rank)
    service.serve(stage, rank_info)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    add_rank_flags(parser)
    run_stage("worker", main, parser)
