"""A real worker whose model takes no time, to measure everything around it."""

import random
from dataclasses import replace

from gpu_workers.batch import Batch, Draw, Pick
from gpu_workers.loading import load_model
from gpu_workers.service import lead
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.stage import Stage, run_stage


class NullExecutor:
    def forward(self, batch: Batch) -> None:
        pass

    def sample(self, draws: list[Draw]) -> list[Pick]:
        return [(token, -random.random(), []) for token in random.choices(range(300, 40000), k=len(draws))]


def serve(stage: Stage) -> None:
    files = ModelFiles(stage.settings.model)
    model = replace(load_model(files, stage.settings), executor=NullExecutor())
    lead(stage, model, files.tokenizer_fingerprint())


if __name__ == "__main__":
    run_stage("worker", serve)
