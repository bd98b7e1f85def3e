FROM python:3.11-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
RUN python -m venv /opt/tokenline
ENV PATH=/opt/tokenline/bin:$PATH
WORKDIR /source
COPY constraints.txt .
# PyTorch's CPU build leaves out gigabytes of CUDA libraries.
RUN pip install --no-cache-dir --constraint constraints.txt --extra-index-url https://download.pytorch.org/whl/cpu torch
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt '.[grpc]' \
    && python -c "import gpu_workers.backends.cpu._portable"

FROM python:3.11-slim-bookworm
RUN useradd --create-home --uid 1000 tokenline \
    && install -d -o tokenline -m 700 /models /run/tokenline
COPY --from=build /opt/tokenline /opt/tokenline
ENV PATH=/opt/tokenline/bin:$PATH HF_HOME=/models
USER tokenline
WORKDIR /home/tokenline
EXPOSE 8000 8001
CMD ["python", "-m", "gateway", "--host", "0.0.0.0"]
