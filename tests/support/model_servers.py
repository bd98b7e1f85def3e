"""Servers whose models are changed through the API, and checkpoints that differ only in their weights."""

import httpx2
import numpy

from tests.support import hashed_models
from tests.support.waiting import wait_until

ADMIN_KEY = "admin-key"


def write_version(folder, number, family="llama", **changes):
    """The same config and tokenizer for every number."""
    path = hashed_models.write_model(folder, family, **changes) / "model.safetensors"
    content = bytearray(path.read_bytes())
    weights = numpy.frombuffer(content, "<u2", offset=8 + int.from_bytes(content[:8], "little"))
    # The lowest bits of each bf16 number.
    weights ^= (numpy.arange(len(weights)) * number % 8).astype("<u2")
    path.write_bytes(content)
    return folder


def admin(server, method, name, **body):
    headers = {"authorization": f"Bearer {ADMIN_KEY}"}
    body = {key: value if isinstance(value, int) else str(value) for key, value in body.items()}
    return httpx2.request(
        method, f"{server.url}/v1/models/{name}", json=body or None, headers=headers, timeout=120
    )


def put(server, name, source, **options):
    response = admin(server, "PUT", name, source=source, **options)
    assert response.is_success, response.text
    return response.json()


def worker_versions(server):
    return {worker["fingerprint"] for worker in server.stages("worker")}


def wait_for_workers(server, count):
    wait_until(
        lambda: sum(not each["rank"] for each in server.stages("worker")) == count, what=f"{count} workers"
    )
