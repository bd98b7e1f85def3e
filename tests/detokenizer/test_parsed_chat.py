"""Reasoning, calls and stop strings, through a server's real stages."""

import json

MESSAGES = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
CALL = '<tool_call>{"name": "f", "arguments": {"n": "four"}}</tool_call>'


def chat(server, reply, **fields):
    server.script(reply)
    response = server.http.post("/v1/chat/completions", json={"messages": MESSAGES} | fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def test_a_stop_string_in_the_thought_stops_nothing(scripted_server):
    message = chat(scripted_server, " Perhaps four</think>Yes", stop=["four"], **THINKING)["message"]
    assert (message["reasoning_content"], message["content"]) == (" Perhaps four", "Yes")


def test_a_call_is_whole_despite_a_stop_string_and_an_open_thought(scripted_server):
    for reply in (f"So</think>{CALL}", f"So{CALL}"):
        choice = chat(scripted_server, reply, tools=TOOLS, stop=["four"], **THINKING)
        (call,) = choice["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == {"n": "four"}
        assert (choice["finish_reason"], choice["message"]["reasoning_content"]) == ("tool_calls", "So")


def test_a_call_that_the_limit_cuts_is_not_reported(scripted_server):
    choice = chat(scripted_server, CALL, tools=TOOLS, max_tokens=35)
    assert choice["finish_reason"] == "length" and not choice["message"].get("tool_calls")


def test_a_special_token_is_a_stop_string(scripted_server):
    stop = ["<|im_start|>"]
    assert chat(scripted_server, "Yes<|im_start|>user", stop=stop)["message"]["content"] == "Yes"
    completion = scripted_server.http.post("/v1/completions", json={"prompt": "Hi", "stop": stop}).json()
    assert (completion["choices"][0]["text"], completion["choices"][0]["finish_reason"]) == ("Yes", "stop")
