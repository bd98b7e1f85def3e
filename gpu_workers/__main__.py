from tokenline.stage import Stage, run_stage


def main(stage: Stage) -> None:
    # Importing torch takes seconds, during which the watchdog should already be running.
    from gpu_workers.service import serve

    serve(stage)


run_stage("worker", main)
