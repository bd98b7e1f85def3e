"""A server whose model is only a GGUF file."""

import pytest

from tests.support.gguf_files import write_llama
from tests.support.gguf_sources import split
from tests.support.processes import Server


@pytest.mark.slow
def test_a_split_file_chats_under_a_grammar(tmp_path):
    parts = split(write_llama(tmp_path / "whole.gguf", "Q4_K", {"attn_v": "Q6_K"}), tmp_path / "parts.gguf")
    with Server(tmp_path, model=parts[1]) as server:
        body = {"messages": [{"role": "user", "content": "Hi"}], "structured_outputs": {"choice": ["né"]}}
        reply = server.http.post("/v1/chat/completions", json=body).json()
    assert (reply["model"], reply["choices"][0]["message"]["content"]) == (str(parts[1]), "né")
