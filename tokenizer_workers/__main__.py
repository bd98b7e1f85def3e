import os
import sys

from tokenline.runtime.stage import Stage, run_stage


def main(stage: Stage) -> None:
    # Transformers loads torch when it can, which here would only cost seconds and 200 MB.
    if not stage.settings.trust_remote_code:
        sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # Only now, since Transformers reads all of the above as it is imported.
    from tokenizer_workers.service import serve

    serve(stage)


run_stage("tokenizer", main)
