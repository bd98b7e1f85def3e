"""The `tokenline` command with another worker: python -m tests.support.serve WORKER_MODULE serve ..."""

import sys

from tokenline.cli.main import main
from tokenline.runtime.stage import STAGE_MODULES

if __name__ == "__main__":
    STAGE_MODULES["worker"] = sys.argv.pop(1)
    main()
