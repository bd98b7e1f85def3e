import argparse

from gpu_workers.group.launch import add_rank_flags, take_place
from tokenline.stage import Stage, run_stage


def main(stage: Stage) -> None:
    place = take_place(stage.settings, stage.flags)
    # Importing torch takes seconds, which the other ranks should spend doing the same.
    from gpu_workers.service import serve

    serve(stage, place)


parser = argparse.ArgumentParser()
add_rank_flags(parser)
run_stage("worker", main, parser)
