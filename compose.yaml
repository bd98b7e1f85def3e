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
    HF_TOKEN: ${HF_TOKEN:-}
  volumes:
    - models:/models
    - sockets:/run/tokenline
  depends_on:
    redis:
      condition: service_healthy

services:
  redis:
    image: redis:7.4-alpine
    command: ["redis-server", "--appendonly", "yes", "--save", "", "--maxmemory-policy", "noeviction"]
    restart: unless-stopped
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    healthcheck:
      test: ["CMD", "redis-cli", "ping"]
      interval: 2s
      retries: 30

  gateway:
    <<: *stage
    command: ["python", "-m", "gateway", "--host", "0.0.0.0"]
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001"]
    healthcheck:
      test: ["CMD", "tokenline", "status"]
      interval: 15s
      start_period: 10m

  broker:
    <<: *stage
    command: ["python", "-m", "broker"]

  tokenizer:
    <<: *stage
    command: ["python", "-m", "tokenizer_workers"]

  worker:
    <<: *stage
    command: ["python", "-m", "gpu_workers"]

  detokenizer:
    <<: *stage
    command: ["python", "-m", "detokenizer"]

volumes:
  models:
  redis:
  sockets:
