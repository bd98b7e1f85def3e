import argparse

from gpu_workers.distributed.launch import add_rank_flags, launch_ranks
from tokenline.runtime.stage import Stage, run_stage


def main(stage: Stage) -> None:
    rank_info = launch_ranks(stage.settings, stage.flags)
    # Importing torch takes seconds, which the other ranks should spend doing the same.
    from gpu_workers.service import serve

    serve(stage, rank_info)


parser = argparse.ArgumentParser()
add_rank_flags(parser)
run_stage("worker", main, parser)
