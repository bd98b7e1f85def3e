"""A real worker whose model takes no time, to measure everything around it."""

import random
from dataclasses import replace

from gpu_workers.batch import Batch
from gpu_workers.loading import load_model
from gpu_workers.sampling.interface import SamplerInput, SamplerOutput
from gpu_workers.service import serve_as_rank_zero
from tokenline.runtime.fingerprints import tokenizer_fingerprint
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.stage import Stage, run_stage


class NullExecutor:
    def forward(self, batch: Batch) -> None:
        pass

    def sample(self, inputs: list[SamplerInput]) -> list[SamplerOutput]:
        tokens = random.choices(range(300, 40000), k=len(inputs))
        return [SamplerOutput(token, -random.random(), []) for token in tokens]


def serve(stage: Stage) -> None:
    files = ModelFiles(stage.settings.model)
    runner = replace(load_model(files, stage.settings), executor=NullExecutor())
    serve_as_rank_zero(stage, runner, tokenizer_fingerprint(files))


if __name__ == "__main__":
    run_stage("worker", serve)
