"""The real worker, with its steps behind a test's gate: python -m tests.support.gated_worker"""

import argparse
import os
from pathlib import Path

from gpu_workers.distributed.launch import add_rank_flags, launch_ranks
from tests.support import step_gate
from tokenline.runtime.stage import run_stage


def main(stage):
    rank_info = launch_ranks(stage.settings, stage.flags)
    # As in the real worker, the other ranks start before torch is imported.
    from gpu_workers import service

    gate = step_gate.StepGate(Path(os.environ[step_gate.VARIABLE]))
    run_loop = service.run_worker_loop

    def run_gated_loop(stage, worker, model, on_idle, adapters):
        run_loop(stage, step_gate.GatedWorker(worker.engine, gate, on_idle), model, on_idle, adapters)

    if os.environ.get("TEST_ROOM_FOR_ONE_MODEL"):
        from gpu_workers import memory

        # What hashed_models' llama takes, and half as much again.
        memory.available_bytes = lambda: 700_000
    service.run_worker_loop = run_gated_loop
    service.serve(stage, rank_info)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    add_rank_flags(parser)
    run_stage("worker", main, parser)
