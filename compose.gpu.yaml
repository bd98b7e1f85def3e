# docker compose -f compose.yaml -f compose.gpu.yaml up --build
services:
  worker:
    build:
      context: .
      args:
        DEVICE: cuda
    environment:
      TOKENLINE_DEVICE: cuda
    # For NCCL.
    shm_size: 1gb
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
