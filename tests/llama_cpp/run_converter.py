"""Runs llama.cpp's converter once for each line of JSON on stdin, and answers with an error or null.

It is a process of its own because the converter brings its own `gguf` package, and it stays up because the
imports take seconds. The converter knows tokenizers by their hashes, so it is given ours ready made.
"""

import json
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path


def main(source):
    sys.path[:0] = [str(source), str(source / "gguf-py"), str(source / "packages")]
    import convert_hf_to_gguf
    import gguf
    from conversion.base import ModelBase, TextModel

    def prepare_metadata(model, vocab_only):
        ModelBase.prepare_metadata(model, vocab_only)
        for key, value in task["tokenizer"].items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            model.gguf_writer.add_key_value(key, value, kind)

    TextModel.prepare_metadata = prepare_metadata
    for line in sys.stdin:
        task, error = json.loads(line), None
        sys.argv = ["convert_hf_to_gguf.py", *task["arguments"]]
        try:
            with redirect_stdout(sys.stderr):
                convert_hf_to_gguf.main()
        except (Exception, SystemExit):
            error = traceback.format_exc()
        print(json.dumps(error), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
