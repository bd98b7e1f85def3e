import json
import shutil

import pytest
import transformers

from tests.support.checkpoints import EOS, FULL_STOP
from tokenizer_workers.input_processor import InputProcessor
from tokenline.errors import ContextLengthExceeded, InvalidRequest, StartupError
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings
from tokenline.schemas.native import NativeBody
from tokenline.schemas.reading import parse_body


@pytest.fixture(scope="module")
def preparer(tiny_model):
    return InputProcessor(ModelFiles(str(tiny_model)), Settings())


def prepare(preparer, **body):
    return preparer.prepare(parse_body(NativeBody, body).to_request("model", 0), 100)


def test_there_is_exactly_one_bos(preparer, tiny_model):
    messages = [{"role": "user", "content": "Hi"}]
    oracle = transformers.AutoTokenizer.from_pretrained(tiny_model)
    (ids,) = prepare(preparer, messages=messages).prompts
    assert list(ids) == oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ids.count(EOS) == prepare(preparer, prompt="Hi").prompts[0].count(EOS) == 1


def test_every_eos_of_the_generation_config_stops(preparer):
    assert prepare(preparer, prompt="Hi", stop_token_ids=[5]).sampling.stop_token_ids == (5, FULL_STOP, EOS)
    assert prepare(preparer, prompt="Hi", stop_token_ids=[5], ignore_eos=True).sampling.stop_token_ids == (5,)


def test_the_reply_may_use_exactly_what_is_left(preparer):
    assert prepare(preparer, prompt=[[1] * 40, [1] * 99]).max_tokens == (60, 1)
    assert prepare(preparer, prompt=[1] * 40, max_tokens=60).max_tokens == (60,)
    with pytest.raises(ContextLengthExceeded, match=r"40 .* 61.* 100"):
        prepare(preparer, prompt=[1] * 40, max_tokens=61)


def test_a_template_that_objects_is_the_requests_fault(preparer):
    with pytest.raises(InvalidRequest, match="system must be first"):
        prepare(preparer, messages=[{"role": "user", "content": "a"}, {"role": "developer", "content": "b"}])


def test_the_models_sampling_defaults_fill_only_what_is_unset(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "top_k": 20}))
    sampling = prepare(
        InputProcessor(ModelFiles(str(folder)), Settings()), prompt="Hi", temperature=1, top_k=None
    ).sampling
    assert (sampling.temperature, sampling.top_k) == (1, 20)

    (folder / "generation_config.json").write_text(json.dumps({"top_p": "high"}))
    with pytest.raises(StartupError, match="top_p"):
        InputProcessor(ModelFiles(str(folder)), Settings())


TOOL = {
    "type": "function",
    "function": {"name": "f", "parameters": {"properties": {"n": {"type": "integer"}}}},
}
CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": '{"n": 7}'}}]}


def with_template(tiny_model, tmp_path, template):
    (tmp_path / "chat.jinja").write_text(template)
    return InputProcessor(ModelFiles(str(tiny_model)), Settings(chat_template=tmp_path / "chat.jinja"))


@pytest.mark.parametrize(
    ("sign", "expected"),
    [("<tool_call>", "hermes"), ("[TOOL_CALLS]", "mistral"), ("ipython", "llama3"), ("?", None)],
)
def test_the_tool_format_comes_from_the_template(tiny_model, tmp_path, sign, expected):
    template = (
        "{% if tools %}{{ tools[0].function.name }} {{ messages[0].tool_calls[0].function.arguments.n }}"
    )
    preparer = with_template(tiny_model, tmp_path, template + "{% endif %} {{ mood }} " + sign + "<think>\n")
    body = {"messages": [CALL], "tools": [TOOL], "chat_template_kwargs": {"mood": "calm"}}
    forced = prepare(preparer, **body, tool_choice="required")
    assert preparer.look_up(forced.prompts[0], False)[1].startswith("f 7 calm") and forced.grammar
    if expected is None:
        with pytest.raises(InvalidRequest, match="works on any model"):
            prepare(preparer, **body)
    else:
        markup = prepare(preparer, **body).output_parser
        assert (markup.tool_format, markup.starts_in_reasoning) == (expected, True)


def test_a_template_with_no_tools_is_given_them_as_text(preparer):
    messages = [
        {"role": "user", "content": "a"},
        CALL,
        {"role": "tool", "content": "42", "tool_call_id": "1"},
    ]
    body = parse_body(NativeBody, {"messages": messages, "tools": [TOOL]})
    _, text = preparer.look_up(body.to_request("model", 0).prompts[0], False)
    assert all(part in text for part in ['"integer"', '"arguments": {"n": 7}', "<tool_response>\n42"])


def test_templates_cannot_be_swapped_by_a_request_or_broken_at_start(preparer, tiny_model, tmp_path):
    with pytest.raises(InvalidRequest, match="cannot set `chat_template`"):
        prepare(preparer, messages=[CALL], chat_template_kwargs={"chat_template": "x"})
    with pytest.raises(StartupError, match="--chat-template"):
        with_template(tiny_model, tmp_path, "{% if %}")


@pytest.mark.parametrize(
    "reach", ["messages.__class__.__mro__", "cycler.__init__.__globals__.os", "messages.pop()"]
)
def test_templates_run_in_a_sandbox(reach, tiny_model, tmp_path):
    with pytest.raises(StartupError, match="unsafe"):
        with_template(tiny_model, tmp_path, "{{ " + reach + " }}")


def test_configured_length_limits_hold(tiny_model):
    preparer = InputProcessor(ModelFiles(str(tiny_model)), Settings(max_input_tokens=5, max_total_tokens=8))
    assert prepare(preparer, prompt=[1] * 9, truncate_prompt_tokens=5).max_tokens == (3,)
    with pytest.raises(ContextLengthExceeded, match="may have 5"):
        prepare(preparer, prompt=[1] * 6)


def test_arguments_that_are_not_sound_json_stay_text(preparer):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '"\\ud800"'}}]}
    assert "ud800" in preparer.look_up(prepare(preparer, messages=[call]).prompts[0], False)[1]
