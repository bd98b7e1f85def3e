"""Calls to the OpenAI routes."""

from concurrent.futures import ThreadPoolExecutor

import openai


def sdk(server, api_key="unused"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=api_key)


def complete(server, **body):
    response = server.http.post("/v1/completions", json={"prompt": "Hi", **body})
    assert response.status_code == 200, response.text
    return response.json()


def complete_overlapping(server, first, others, head_start=0):
    """The choices for each body. The others join when the first has had `head_start` steps."""
    server.wait_until_idle()
    with ThreadPoolExecutor(1 + len(others)) as pool, server.steps.held():
        replies = [pool.submit(complete, server, **first)]
        server.steps.allow(head_start)
        replies += [pool.submit(complete, server, **body) for body in others]
        server.wait_for_sequences(len(replies))
    return [reply.result()["choices"] for reply in replies]
