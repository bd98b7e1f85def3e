# cpu or cuda.
ARG DEVICE=cpu

FROM python:3.11-slim-bookworm AS base-cpu
# PyTorch's CPU build leaves out gigabytes of CUDA libraries.
ENV PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu

FROM python:3.11-slim-bookworm AS base-cuda
# Triton compiles a small launcher at run time.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
# GKE mounts the node's driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib PATH=/usr/local/nvidia/bin:$PATH

FROM base-${DEVICE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
RUN python -m venv /opt/tokenline
ENV PATH=/opt/tokenline/bin:$PATH
WORKDIR /source
COPY constraints.txt .
RUN pip install --no-cache-dir --constraint constraints.txt torch
COPY . .
# From another folder, or the import would find the source and not what was built.
RUN pip install --no-cache-dir --constraint constraints.txt '.[grpc,tracing]' \
    && cd / && python -c "import gpu_workers.backends.cpu._portable"

FROM base-${DEVICE}
RUN useradd --create-home --uid 1000 tokenline \
    && install -d -o tokenline -m 700 /models /run/tokenline /run/kv-cache
COPY --from=build /opt/tokenline /opt/tokenline
ENV PATH=/opt/tokenline/bin:$PATH HF_HOME=/models TRITON_CACHE_DIR=/models/triton XDG_CACHE_HOME=/models/cache
USER 1000
WORKDIR /home/tokenline
EXPOSE 8000 8001
CMD ["python", "-m", "gateway", "--host", "0.0.0.0"]
