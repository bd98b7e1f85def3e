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
    TOKENLINE_ADMIN_KEY: ${TOKENLINE_ADMIN_KEY:-}
    TOKENLINE_LOG_FORMAT: ${TOKENLINE_LOG_FORMAT:-}
    TOKENLINE_TOKENIZER: ${TOKENLINE_TOKENIZER:-}
    TOKENLINE_QUANTIZE: ${TOKENLINE_QUANTIZE:-}
    TOKENLINE_TENSOR_PARALLEL: ${TOKENLINE_TENSOR_PARALLEL:-}
    TOKENLINE_WORKERS: ${TOKENLINE_WORKERS:-}
    TOKENLINE_REDIS_MEMORY: ${TOKENLINE_REDIS_MEMORY:-}
    TOKENLINE_EVICT_FINISHED: ${TOKENLINE_EVICT_FINISHED:-}
    HF_TOKEN: ${HF_TOKEN:-}
  volumes:
    - models:/models
    - sockets:/run/tokenline
  # Compose stops a service before those that it depends on, so a stage can say goodbye to the broker.
  depends_on:
    redis: {condition: service_healthy}
    broker: {condition: service_started}
  healthcheck:
    test: ["CMD-SHELL", "find /tmp/ready -newermt '-10 seconds' | grep -q ."]
    interval: 5s
    # A first start downloads the model.
    start_period: 30m

services:
  redis:
    image: redis:7.4-alpine
    # With a memory limit, add a --maxmemory of half of it: Redis cannot see the limit.
    command: redis-server --appendonly yes --save "" --maxmemory-policy noeviction --lazyfree-lazy-expire yes
    restart: unless-stopped
    # Not 6379, which a Redis on the host may have.
    ports: ["127.0.0.1:${TOKENLINE_REDIS_PORT:-6390}:6379"]
    volumes: ["redis:/data"]
    healthcheck:
      test: ["CMD-SHELL", "redis-cli ping | grep -q PONG"]
      interval: 2s
      retries: 30

  gateway:
    <<: *stage
    command: ["python", "-m", "gateway", "--ready-file", "/tmp/ready", "--host", "0.0.0.0"]
    ports:
      - "127.0.0.1:${TOKENLINE_PORT:-8000}:8000"
      - "127.0.0.1:${TOKENLINE_GRPC_PORT:-8001}:8001"
    # It drains for up to 25 s (--drain-timeout), and needs every other service meanwhile.
    stop_grace_period: 35s
    depends_on:
      redis: {condition: service_healthy}
      broker: {condition: service_started}
      tokenizer: {condition: service_started}
      worker: {condition: service_started}
      detokenizer: {condition: service_started}

  broker:
    <<: *stage
    command: ["python", "-m", "broker", "--ready-file", "/tmp/ready"]
    depends_on:
      redis: {condition: service_healthy}
    volumes:
      - models:/models
      - sockets:/run/tokenline
      # Docker empties a tmpfs volume when no container has it, as while the only worker restarts.
      - kv-cache:/run/kv-cache:ro

  tokenizer:
    <<: *stage
    command: ["python", "-m", "tokenizer_workers", "--ready-file", "/tmp/ready"]

  worker:
    <<: *stage
    command: ["python", "-m", "gpu_workers", "--ready-file", "/tmp/ready", "--kv-cache-dir", "/run/kv-cache"]
    volumes:
      - models:/models
      - sockets:/run/tokenline
      # A container's own /dev/shm is small, and is lost when it restarts.
      - kv-cache:/run/kv-cache
    # Workers divide the cores and the memory by this same variable.
    scale: ${TOKENLINE_WORKERS:-1}

  detokenizer:
    <<: *stage
    command: ["python", "-m", "detokenizer", "--ready-file", "/tmp/ready"]

volumes:
  kv-cache:
    driver_opts: {type: tmpfs, device: tmpfs, o: "uid=1000,mode=700"}
  models:
  redis:
  sockets:
