name: tokenline

x-stage: &stage
  build: .
  restart: unless-stopped
  init: true
  environment:
    TOKENLINE_MODEL: ${TOKENLINE_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
    TOKENLINE_REDIS_URL: redis://redis:6379
    # A socket in a shared volume, so that nothing but the stages can reach the broker.
    TOKENLINE_BROKER_ADDRESS: ipc:///run/tokenline/broker.sock
    # Empty is unset.
    TOKENLINE_API_KEY: ${TOKENLINE_API_KEY:-}
    TOKENLINE_LOG_FORMAT: ${TOKENLINE_LOG_FORMAT:-}
    TOKENLINE_QUANTIZE: ${TOKENLINE_QUANTIZE:-}
    TOKENLINE_TENSOR_PARALLEL: ${TOKENLINE_TENSOR_PARALLEL:-}
    TOKENLINE_WORKERS: ${TOKENLINE_WORKERS:-}
    HF_TOKEN: ${HF_TOKEN:-}
  volumes:
    - models:/models
    - sockets:/run/tokenline
  depends_on:
    redis:
      condition: service_healthy
  healthcheck:
    test: ["CMD-SHELL", "find /tmp/ready -newermt '-10 seconds' | grep -q ."]
    interval: 5s
    # A first start downloads the model.
    start_period: 30m

services:
  redis:
    image: redis:7.4-alpine
    command: ["redis-server", "--appendonly", "yes", "--save", "", "--maxmemory-policy", "noeviction"]
    restart: unless-stopped
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    healthcheck:
      test: ["CMD-SHELL", "redis-cli ping | grep -q PONG"]
      interval: 2s
      retries: 30

  gateway:
    <<: *stage
    command: ["python", "-m", "gateway", "--ready-file", "/tmp/ready", "--host", "0.0.0.0"]
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001"]

  broker:
    <<: *stage
    command: ["python", "-m", "broker", "--ready-file", "/tmp/ready"]

  tokenizer:
    <<: *stage
    command: ["python", "-m", "tokenizer_workers", "--ready-file", "/tmp/ready"]

  worker:
    <<: *stage
    command: ["python", "-m", "gpu_workers", "--ready-file", "/tmp/ready"]
    # Workers divide the cores and the memory by this same variable.
    scale: ${TOKENLINE_WORKERS:-1}

  detokenizer:
    <<: *stage
    command: ["python", "-m", "detokenizer", "--ready-file", "/tmp/ready"]

volumes:
  models:
  redis:
  sockets:
