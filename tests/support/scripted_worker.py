"""The toy worker, steered by biases to write what a test has scripted. A grammar still has the last word."""

import argparse
import json
import re
from functools import lru_cache
from pathlib import Path

from tokenizers import Tokenizer

from gpu_workers.engine import batch_builder
from tests.support import toy_worker
from tokenline.runtime.stage import run_stage


def main(stage):
    folder = Path(stage.settings.model)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    eos = json.loads((folder / "config.json").read_text())["eos_token_id"][0]
    # Where a grammar has forced it off the script, it ends as soon as it may.
    endings = ((eos, 100.0), *zip(b'"}]{', (80.0, 60.0, 40.0, 20.0), strict=True))
    unscripted_input = batch_builder._sampling_input

    @lru_cache(64)
    def reply_to(prompt):
        """Keyed by the prompt's object, so each attempt reads the script once."""
        text = tokenizer.decode(list(prompt.token_ids), skip_special_tokens=False)
        (folder.parent / "last-prompt").write_text(text)
        rules = json.loads((folder.parent / "script.json").read_text())
        reply = next((reply for pattern, reply in rules if re.search(pattern, text, re.DOTALL)), "")
        return [*tokenizer.encode(reply, add_special_tokens=False).ids, eos]

    def scripted_input(sequence, row):
        params = unscripted_input(sequence, row)
        reply, written = reply_to(sequence.prompt), list(sequence.output_ids)
        params.logit_bias += endings
        if len(written) < len(reply) and written == reply[: len(written)]:
            params.logit_bias += ((reply[len(written)], 200.0),)
        return params

    batch_builder._sampling_input = scripted_input
    toy_worker.MAX_MODEL_LEN = 1 << 18
    toy_worker.main(stage)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--gpu", help="the supervisor passes it to every worker")
    run_stage("worker", main, parser)
