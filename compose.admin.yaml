# For models and weights that change through the API:
# TOKENLINE_ADMIN_KEY=... docker compose -f compose.yaml -f compose.admin.yaml up
x-checkpoints: &checkpoints
  volumes: ["${TOKENLINE_CHECKPOINTS:-./checkpoints}:/checkpoints:ro"]

services:
  gateway: *checkpoints
  tokenizer: *checkpoints
  detokenizer: *checkpoints
  worker:
    <<: *checkpoints
    command: ["python", "-m", "tokenline.supervisor", "--ready-file", "/tmp/ready", "--kv-cache-dir", "/run/kv-cache"]
    # The launcher starts TOKENLINE_WORKERS workers itself.
    scale: 1
