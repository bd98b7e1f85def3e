"""A request's field works, is refused by name, or is accepted and named as ignored."""

import random
import string

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from gateway.api.openai.bodies import ChatBody, CompletionBody
from tests.support.scripted_server import ScriptedServer
from tokenline.errors import InvalidRequest, UnsupportedParameter
from tokenline.schemas import near_miss, reading
from tokenline.schemas.field_policy import FieldPolicy, field_policy, report_ignored
from tokenline.schemas.foreign_fields import HINTS, NO_OP_VALUES
from tokenline.schemas.limits import MAX_FREE_FORM_VALUES, MAX_IGNORED_FIELDS, MAX_MESSAGES
from tokenline.schemas.native import NativeBody
from tokenline.schemas.reading import parse_body

HEADER = "x-tokenline-ignored"
USER = {"role": "user", "content": "Hi"}
CHAT = {"messages": [USER]}
TOOLS = [{"type": "function", "function": {"name": name}} for name in "abc"]
TEXT_TENSOR = {"name": "text_input", "datatype": "BYTES", "shape": [1, 1], "data": ["Hi"]}
# Each dialect's route, and its body with more fields where the sampling options go.
DIALECTS = {
    "/v1/chat/completions": lambda fields: CHAT | fields,
    "/v1/completions": lambda fields: {"prompt": "Hi"} | fields,
    "/v1/responses": lambda fields: {"input": "Hi"} | fields,
    "/generate": lambda fields: {"inputs": "Hi", "parameters": fields},
    "/v2/models/ensemble/generate": lambda fields: {"text_input": "Hi"} | fields,
    "/v2/models/ensemble/infer": lambda fields: {
        "inputs": [
            TEXT_TENSOR,
            *(
                {"name": name, "datatype": "FP32", "shape": [1, 1], "data": [value]}
                for name, value in fields.items()
            ),
        ]
    },
}


def read(content, body_type=ChatBody, accepts_unknown=True):
    """The request, and the fields that were ignored."""
    policy = FieldPolicy(accepts_unknown)
    with field_policy(policy):
        return parse_body(body_type, content).to_request("model", 0), list(policy.ignored)


def chat_of(**fields):
    return read(CHAT | fields)[0].prompts[0]


def refusal(content, body_type=ChatBody, **options):
    with pytest.raises(InvalidRequest) as caught:
        read(content, body_type, **options)
    return caught.value


def allowed_tools(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


@pytest.fixture
def served(scripted_server):
    scripted_server.script("Yes")
    return scripted_server


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("temprature", "temperature"),
        ("Temperature", "temperature"),
        ("tempratuer", "temperature"),
        ("maxTokens", "max_tokens"),
        ("max_token", "max_tokens"),
        ("topp", "top_p"),
        ("top-k", "top_k"),
        ("stpo", "stop"),
        ("stops", "stop"),
        ("sed", "seed"),
        ("steam", "stream"),
        ("modle", "model"),
        ("tool", "tools"),
        ("presense_penality", "presence_penalty"),
        ("cache_slat", "cache_salt"),
        ("repeat_penalty", "repetition_penalty"),
        ("max_new_tokens", "max_tokens"),
        ("stop_sequences", "stop"),
    ],
)
def test_a_near_miss_is_refused_with_the_name_that_was_meant(written, meant):
    error = refusal(CHAT | {written: 2})
    assert (type(error), error.param) == (UnsupportedParameter, written)
    assert error.message.endswith(f"Did you mean `{meant}`?")


def test_a_near_miss_is_found_within_a_message_and_before_the_field_that_it_leaves_missing():
    error = refusal({"messages": [USER, {"role": "user", "contnet": "Hi"}]})
    assert error.param == "messages[1].contnet" and "`content`" in error.message
    assert "Did you mean `messages`?" in refusal({"mesages": [USER]}).message


def test_a_name_that_one_object_ignores_may_be_a_near_miss_in_another():
    assert refusal({"messages": [USER | {"contents": 1}], "contents": 1}).param == "messages[0].contents"


@pytest.mark.parametrize(
    "name",
    [
        "mode",
        "models",
        "speed",
        "step",
        "top_n",
        "min_keep",
        "id",
        "tags",
        "user_id",
        "trace_id",
        "provider",
        "transforms",
        "keep_alive",
        "options",
        "usage",
        "extra_body",
        "request_timeout",
        "max_retries",
        "litellm_params",
        "reasoning_summary",
        "stream_mode",
        "tool_stream",
    ],
)
def test_a_plausible_name_is_not_taken_for_a_misspelling(name):
    assert read(CHAT | {name: 1}) == (read(CHAT)[0], [name])


@pytest.mark.parametrize("name", sorted(HINTS))
def test_a_hint_is_named_and_changes_nothing_even_with_strict_fields(name):
    assert read(CHAT | {name: "x"}, accepts_unknown=False) == (read(CHAT)[0], [name])


@pytest.mark.parametrize("name", sorted(NO_OP_VALUES.keys() - ChatBody.model_fields.keys()))
def test_a_field_that_changes_the_result_is_refused_unless_it_asks_for_nothing(name):
    error = refusal(CHAT | {name: "x"})
    assert (type(error), error.param) == (UnsupportedParameter, name)
    for value in (None, *NO_OP_VALUES[name]):
        assert read(CHAT | {name: value}) == read(CHAT)


@pytest.mark.parametrize(
    ("body_type", "sdk_types"), [(ChatBody, chat_create_params), (CompletionBody, completion_create_params)]
)
def test_every_field_of_the_openai_sdk_has_a_kind(body_type, sdk_types):
    names = sdk_types.CompletionCreateParamsBase.__annotations__.keys()
    assert names - body_type.model_fields.keys() - HINTS - NO_OP_VALUES.keys() == set()


def test_a_chat_takes_add_special_tokens_only_as_false():
    assert read(CHAT | {"add_special_tokens": False}) == read(CHAT)
    assert refusal(CHAT | {"add_special_tokens": True}).param == "add_special_tokens"


@pytest.mark.parametrize("fields", [{"tools": TOOLS}, CHAT, {"top_logprobs": 2}])
def test_a_completion_refuses_the_fields_of_a_chat(fields):
    assert [refusal({"prompt": "Hi"} | fields, CompletionBody).param] == list(fields)


def test_ignored_fields_are_named_by_their_paths_and_reach_no_template():
    cached = {"cache_control": {"type": "ephemeral"}}
    call = {"id": "1", "function": {"name": "a"}}
    plain = {"messages": [USER, {"role": "assistant", "tool_calls": [call]}], "tools": TOOLS[:1]}
    marked = cached | {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Hi"} | cached]},
            {"role": "assistant", "tool_calls": [call | {"extra_content": {}}]} | cached,
        ],
        "tools": [TOOLS[0] | cached],
        "stream_options": {"include_obfuscation": True},
    }
    request, ignored = read(marked)
    assert request == read(plain)[0]
    assert set(ignored) == {
        "cache_control",
        "messages[].cache_control",
        "messages[].content[].cache_control",
        "messages[].tool_calls[].extra_content",
        "tools[].cache_control",
        "stream_options.include_obfuscation",
    }


def test_strict_fields_reach_into_messages_and_their_parts():
    assert refusal({"messages": [USER | {"mood": 1}]}, accepts_unknown=False).param == "messages[0].mood"
    part = {"type": "text", "text": "Hi", "mood": 1}
    assert "`mood`" in refusal({"messages": [USER | {"content": [part]}]}, accepts_unknown=False).message


def test_unknown_names_are_limited_and_each_is_judged_once(monkeypatch):
    judged = []
    monkeypatch.setattr(reading, "near_miss", lambda name, known: judged.append(name))
    read({"messages": [USER | {"mood": 1}] * MAX_MESSAGES})
    assert set(judged) == {"mood"} and len(judged) <= 2
    read({"messages": [USER | {f"{index:064}": 1} for index in range(MAX_MESSAGES)]})
    assert len(judged) <= 4
    messages = [USER | {f"field_{index}": 1} for index in range(MAX_MESSAGES)]
    assert f"more than {MAX_IGNORED_FIELDS} fields" in refusal({"messages": messages}).message
    assert len(set(judged)) == MAX_IGNORED_FIELDS + 3


def test_what_a_dialect_reports_cannot_make_the_header_long():
    policy = FieldPolicy(accepts_unknown=True)
    with field_policy(policy):
        for index in range(1000):
            report_ignored(f"{index}" + "x" * 1000)
    assert len(", ".join(policy.ignored)) < 5000


@pytest.mark.parametrize("name", ["mood", "prediction", "cache_control"])
def test_with_no_policy_hints_and_unknown_fields_are_refused(name):
    """As in the inbox."""
    with pytest.raises(UnsupportedParameter, match=name):
        parse_body(NativeBody, CHAT | {"user": "a note", name: 1})


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"reasoning_effort": "low"}, {"reasoning_effort": "low", "enable_thinking": True}),
        ({"reasoning_effort": "none"}, {"reasoning_effort": "none", "enable_thinking": False}),
        (
            {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}},
            {"reasoning_effort": "none", "enable_thinking": True},
        ),
        ({"documents": [{"text": "A"}]}, {"documents": [{"text": "A"}]}),
    ],
)
def test_fields_that_are_for_the_template_reach_it(fields, options):
    assert chat_of(**fields).template_options == options


@pytest.mark.parametrize(
    ("sent", "rendered"),
    [
        ({"content": None}, {"content": ""}),
        ({"content": []}, {"content": ""}),
        ({"content": "A", "reasoning": "R"}, {"content": "A", "reasoning_content": "R"}),
        ({"reasoning": "R", "reasoning_content": "C"}, {"content": "", "reasoning_content": "C"}),
        ({"content": None, "refusal": "No"}, {"content": "No"}),
        ({"content": [{"type": "refusal", "refusal": "No"}]}, {"content": "No"}),
    ],
)
def test_a_reply_may_be_sent_back_in_any_of_its_forms(sent, rendered):
    role = {"role": "assistant"}
    assert chat_of(messages=[USER, role | sent]).messages[1] == role | rendered


def test_allowed_tools_narrow_the_calls_and_leave_the_prompt_alone():
    chat = chat_of(tools=TOOLS, tool_choice=allowed_tools("auto", *TOOLS[1:]))
    assert (list(chat.tools), chat.allowed_tools, chat.required_tools) == (TOOLS, ("b", "c"), ())
    chat = chat_of(tools=TOOLS, tool_choice=allowed_tools("required", TOOLS[1]))
    assert (list(chat.tools), chat.required_tools, chat.single_call) == (TOOLS, ("b",), False)
    assert chat_of(tools=TOOLS, tool_choice=allowed_tools("auto")) == chat_of(tools=TOOLS, tool_choice="none")


def test_strict_and_parallel_tool_calls_reach_the_chat():
    tool = {"type": "function", "function": {"name": "a", "strict": True}}
    chat = chat_of(tools=[tool], parallel_tool_calls=False)
    assert chat.tools == (tool,) and chat.single_call


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": TOOLS[:1], "tool_choice": allowed_tools("auto", TOOLS[1])}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": allowed_tools("required")}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": allowed_tools("any", TOOLS[0])}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": allowed_tools("auto", "a")}, "tool_choice"),
        ({"messages": [{"role": "user"}]}, "messages[0]"),
        ({"reasoning_effort": "lots"}, "reasoning_effort"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "response_format.schema"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        ({"prompt_logprobs": 1, "beam_width": 2}, "prompt_logprobs"),
        ({"prompt_logprobs": -1}, "prompt_logprobs"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ],
)
def test_a_value_that_cannot_be_honoured_is_refused(fields, param):
    assert refusal(CHAT | fields).param == param


@pytest.mark.parametrize("body_type", [ChatBody, CompletionBody, NativeBody])
def test_values_that_every_body_takes(body_type):
    prompt = CHAT if body_type is ChatBody else {"prompt": "Hi"}
    fields = {"stop": ["", "a"], "prompt_logprobs": 0, "return_token_ids": True}
    request, _ = read(prompt | fields, body_type)
    assert request.sampling.stop == ("a",)
    assert (request.sampling.prompt_logprobs, request.sampling.return_token_ids) == (0, True)


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_minus_one_is_the_rest_of_the_context_only_on_openais_routes(name):
    assert read(CHAT | {name: -1})[0].max_tokens is None
    assert read({"prompt": "Hi", name: -1}, CompletionBody)[0].max_tokens is None
    assert refusal(CHAT | {name: -1}, NativeBody).param == name


def test_no_stop_and_no_limit_give_the_whole_reply(scripted_server):
    reply = "More than the sixteen tokens of a completion."
    scripted_server.script(reply)
    response = scripted_server.http.post(
        "/v1/completions", json={"prompt": "Hi", "stop": "", "max_tokens": -1}
    )
    assert response.json()["choices"][0]["text"] == reply


@pytest.mark.parametrize("route", DIALECTS)
def test_each_dialect_has_the_three_kinds(served, route):
    def post(**fields):
        return served.http.post(route, json=DIALECTS[route](fields))

    plain, unknown = post(), post(mood=1)
    assert (plain.status_code, unknown.status_code) == (200, 200)
    assert HEADER not in plain.headers
    assert unknown.headers[HEADER] == ("parameters.mood" if route == "/generate" else "mood")
    for name, said in [("temprature", "Did you mean `temperature`?"), ("top_a", "top_a` is not supported")]:
        refused = post(**{name: 0.5})
        assert refused.status_code in (400, 422) and said in refused.text


@pytest.mark.parametrize(
    ("route", "body", "said"),
    [
        ("/generate", {"inputs": "Hi", "max_new_tokens": 3}, "`max_new_tokens` is not supported"),
        ("/generate", {"inputs": "Hi", "parameters": {"max_tokens": 3}}, "Did you mean `max_new_tokens`?"),
        ("/generate", {"inputs": "Hi", "parameters": {"watermark": True}}, "watermark` is not supported"),
        ("/v2/models/ensemble/generate", {"text_input": "Hi", "lora_task_id": 1}, "`lora_task_id` is not"),
        ("/v2/models/ensemble/generate", {"text_input": "Hi", "min_p": 0.5}, "`min_p` is not supported"),
        ("/v1/responses", {"input": "Hi", "instrucions": "A"}, "Did you mean `instructions`?"),
        ("/v1/requests", {"prompt": "Hi", "mood": 1}, "`mood` is not supported"),
    ],
)
def test_what_a_dialect_cannot_ignore(served, route, body, said):
    response = served.http.post(route, json=body)
    assert response.status_code in (400, 422) and said in response.text


def test_a_stream_has_the_header_and_the_log_names_a_field_once(served):
    for _ in range(2):
        response = served.http.post(
            "/v1/chat/completions", json=CHAT | {"stream": True, "é\r\nb": 1, "weather": 1}
        )
        assert response.headers[HEADER] == "%C3%A9%0D%0Ab, weather"
    assert served.log.count("`weather` was ignored") == 1


def test_tritons_request_parameters_are_named(served):
    body = {"inputs": [TEXT_TENSOR], "parameters": {"priority": 1, "binary_data_output": False}}
    assert served.http.post("/v2/models/ensemble/infer", json=body).headers[HEADER] == "parameters.priority"


@pytest.mark.slow
def test_strict_fields_refuses_unknown_fields_on_every_route(tmp_path):
    routes = DIALECTS | {
        "/tokenize": DIALECTS["/v1/completions"],
        "/detokenize": lambda fields: {"tokens": [1]} | fields,
    }
    with ScriptedServer(tmp_path, strict_fields=True) as server:
        for route, body_with in routes.items():
            response = server.http.post(route, json=body_with({"mood": 1}))
            assert response.status_code in (400, 422) and "mood` is not supported" in response.text, route
        hinted = server.http.post("/v1/chat/completions", json=CHAT | {"verbosity": "low"})
        assert hinted.headers[HEADER] == "verbosity"


def test_each_served_name_is_a_model_with_its_context_length(served):
    max_model_len = served.http.post("/tokenize", json={"prompt": "Hi"}).json()["max_model_len"]
    cards = served.http.get("/v1/models").json()["data"]
    assert max_model_len > 0
    assert [(card["id"], card["root"], card["max_model_len"]) for card in cards] == [
        ("scripted", served.model, max_model_len),
        ("alias", served.model, max_model_len),
    ]
    assert served.http.get("/v1/models/alias").json() == cards[1]


def test_strict_tools_give_way_to_ignore_eos_and_say_so(scripted_server):
    scripted_server.script("Hi")
    tools = [{"type": "function", "function": {"name": "f", "strict": True}}]
    body = {"messages": [{"role": "user", "content": "x"}], "tools": tools, "max_tokens": 5}
    reply = scripted_server.http.post("/v1/chat/completions", json=body | {"ignore_eos": True})
    assert reply.json()["usage"]["completion_tokens"] == 5
    assert reply.headers["x-tokenline-ignored"] == "tools[].function.strict"


def history_with(arguments):
    call = {"id": "c", "type": "function", "function": {"name": "a", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "c", "content": "Done"}
    return {"messages": [USER, {"role": "assistant", "tool_calls": [call]}, result], "tools": TOOLS}


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/requests", "/tokenize"])
def test_a_calls_arguments_may_be_an_object(scripted_server, route):
    as_object, as_text = {"é": [1, None], "n": 10**30}, f'{{"é": [1, null], "n": {10**30}}}'
    assert read(history_with(as_object)) == read(history_with(as_text))
    assert scripted_server.http.post(route, json=history_with(as_object)).is_success


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([1], "an object, or its JSON text"),
        ({"a": [[0.1] * (MAX_FREE_FORM_VALUES // 2)] * 2}, f"limit of {MAX_FREE_FORM_VALUES}"),
        ({"a": [10**4000] * 1000}, f"limit of {MAX_FREE_FORM_VALUES}"),
    ],
    ids=["a list", "many values", "long numbers"],
)
def test_arguments_that_are_no_object_or_too_much_to_write_out_are_refused(arguments, cause):
    error = refusal(history_with(arguments))
    assert error.param == "messages[1].tool_calls[0].function.arguments" and cause in error.message


def test_few_unknown_names_need_the_slow_comparison(monkeypatch):
    compared = []
    monkeypatch.setattr(near_miss, "get_close_matches", lambda word, names, *limits: compared.extend(names))
    rng = random.Random(0)
    read(CHAT | {"".join(rng.choices(string.ascii_lowercase, k=16)): 1 for _ in range(MAX_IGNORED_FIELDS)})
    assert len(compared) < MAX_IGNORED_FIELDS


def test_a_bare_string_is_a_text_part():
    content = ["One", {"type": "text", "text": "Two"}]
    assert chat_of(messages=[USER | {"content": content}]).messages[0]["content"] == "One\nTwo"
