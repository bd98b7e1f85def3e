import json
import shutil
from dataclasses import replace

import pytest
import transformers
from tokenizers import Tokenizer, processors

from tests.support import hashed_models
from tests.support.hashed_models import EOS
from tokenizer_workers.input_processor import InputProcessor
from tokenline.errors import ContextLengthExceeded, InvalidRequest, StartupError
from tokenline.protocol.request import Chat, Request, SamplingParams
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings
from tokenline.schemas.native import NativeBody
from tokenline.schemas.reading import parse_body

FULL_STOP = ord(".")
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if 'rude' in m.content %}{{ raise_exception('be polite') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    """Its tokenizer and its template each add a BOS, which is also an EOS, as "." is."""
    folder = hashed_models.write_model(tmp_path_factory.mktemp("model"), "llama")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|end|> $A", special_tokens=[("<|end|>", EOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= {"bos_token": "<|end|>", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, FULL_STOP]}))
    return folder


@pytest.fixture(scope="module")
def processor(model_folder):
    return InputProcessor(ModelFiles(str(model_folder)), Settings())


def process(processor, max_sequence_tokens=100, **body):
    return processor.process_request(parse_body(NativeBody, body).to_request("model", 0), max_sequence_tokens)


def test_there_is_exactly_one_bos(processor, model_folder):
    messages = [{"role": "user", "content": "Hi"}]
    oracle = transformers.AutoTokenizer.from_pretrained(model_folder)
    (ids,) = process(processor, messages=messages).prompts
    assert list(ids) == oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ids.count(EOS) == process(processor, prompt="Hi").prompts[0].count(EOS) == 1


def test_every_eos_of_the_generation_config_stops(processor):
    assert process(processor, prompt="Hi", stop_token_ids=[5]).sampling.stop_token_ids == (5, FULL_STOP, EOS)
    assert process(processor, prompt="Hi", stop_token_ids=[5], ignore_eos=True).sampling.stop_token_ids == (
        5,
    )


def test_the_reply_may_use_exactly_what_is_left(processor):
    assert process(processor, prompt=[[1] * 40, [1] * 99]).max_tokens == (60, 1)
    assert process(processor, prompt=[1] * 40, max_tokens=60).max_tokens == (60,)
    with pytest.raises(ContextLengthExceeded, match=r"40 .* 61.* 100"):
        process(processor, prompt=[1] * 40, max_tokens=61)


def test_a_template_that_raises_is_the_requests_fault(processor):
    with pytest.raises(InvalidRequest, match="be polite"):
        process(processor, messages=[{"role": "user", "content": "rude"}])


def test_the_models_sampling_defaults_fill_only_what_is_unset(model_folder, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "top_k": 20}))
    sampling = process(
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


def with_template(model_folder, tmp_path, template):
    (tmp_path / "chat.jinja").write_text(template)
    return InputProcessor(ModelFiles(str(model_folder)), Settings(chat_template=tmp_path / "chat.jinja"))


@pytest.mark.parametrize(
    ("marker", "expected"),
    [("<tool_call>", "hermes"), ("[TOOL_CALLS]", "mistral"), ("ipython", "llama3"), ("?", "hermes")],
)
def test_the_tool_format_comes_from_the_template(model_folder, tmp_path, marker, expected):
    template = (
        "{% if tools %}{{ tools[0].function.name }} {{ messages[0].tool_calls[0].function.arguments.n }}"
    )
    processor = with_template(
        model_folder, tmp_path, template + "{% endif %} {{ mood }} " + marker + "<think>\n"
    )
    body = {"messages": [CALL], "tools": [TOOL], "chat_template_kwargs": {"mood": "calm"}}
    forced = process(processor, **body, tool_choice="required")
    assert processor.detokenize(forced.prompts[0]).startswith("f 7 calm") and forced.grammar
    parser_config = process(processor, **body).output_parser
    assert (parser_config.tool_format, parser_config.starts_in_reasoning) == (expected, True)


def test_a_template_with_no_tools_is_given_them_as_text(processor):
    messages = [
        {"role": "user", "content": "a"},
        CALL,
        {"role": "tool", "content": "42", "tool_call_id": "1"},
    ]
    body = parse_body(NativeBody, {"messages": messages, "tools": [TOOL]})
    text = processor.detokenize(processor.tokenize(body.to_request("model", 0).prompts[0], False).ids)
    assert all(part in text for part in ['"integer"', '"arguments": {"n": 7}', "<tool_response>\n42"])


def test_templates_cannot_be_swapped_by_a_request_or_broken_at_start(processor, model_folder, tmp_path):
    with pytest.raises(InvalidRequest, match="cannot set `tokenize`"):
        process(processor, messages=[CALL], chat_template_kwargs={"tokenize": True})
    with pytest.raises(InvalidRequest, match="no chat template named 'x'"):
        process(processor, messages=[CALL], chat_template_kwargs={"chat_template": "x"})
    with pytest.raises(StartupError, match="--chat-template"):
        with_template(model_folder, tmp_path, "{% if %}")


@pytest.mark.parametrize(
    "expression", ["messages.__class__.__mro__", "cycler.__init__.__globals__.os", "messages.pop()"]
)
def test_templates_run_in_a_sandbox(expression, model_folder, tmp_path):
    with pytest.raises(StartupError, match="unsafe"):
        with_template(model_folder, tmp_path, "{{ " + expression + " }}")


def test_configured_length_limits_hold(model_folder):
    processor = InputProcessor(
        ModelFiles(str(model_folder)), Settings(max_input_tokens=5, max_total_tokens=8)
    )
    assert process(processor, prompt=[1] * 9, truncate_prompt_tokens=5).max_tokens == (3,)
    with pytest.raises(ContextLengthExceeded, match="may have 5"):
        process(processor, prompt=[1] * 6)


def test_arguments_that_are_not_sound_json_stay_text(processor):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '"\\ud800"'}}]}
    assert "ud800" in processor.detokenize(process(processor, messages=[call]).prompts[0])


def test_any_eos_may_end_a_grammar(processor):
    grammar = process(processor, prompt="Hi", guided_regex="a+").grammar
    assert (grammar.eos, grammar.other_eos) == (EOS, (FULL_STOP,))


def test_only_a_strict_tool_that_may_be_called_needs_a_grammar(processor):
    strict = {"type": "function", "function": {"name": "g", "strict": True}}
    chat = Chat(({"role": "user", "content": "Hi"},), tools=(TOOL, strict))

    def job(**changes):
        return processor.process_request(Request((replace(chat, **changes),)), 1000)

    assert job().grammar and job().output_parser.tool_format == "hermes"
    assert job(tools=(TOOL,)).grammar is job(allowed_tools=("f",)).grammar is None


@pytest.mark.parametrize(
    ("ending", "options", "reasoning_format"),
    [
        ("", {}, None),
        ("<think>", {}, "think"),
        ("{# </think> #}", {}, "think"),
        ("{# </think> #}", {"enable_thinking": False}, None),
        ("<think></think>", {}, None),
        ("{# [THINK] #}", {}, "mistral"),
        ("{# <|channel>thought #}", {}, None),
        ("{# <|channel>thought #}<|think|>", {}, "gemma4"),
        ("{% if thinking %}Say 'Here is my thought process:'.{% endif %}", {}, None),
        ("{% if thinking %}Say 'Here is my thought process:'.{% endif %}", {"thinking": True}, "granite"),
    ],
)
def test_a_grammar_leaves_room_for_a_thought_only_if_the_model_would_have_one(
    model_folder, tmp_path, ending, options, reasoning_format
):
    processor = with_template(model_folder, tmp_path, CHAT_TEMPLATE + ending)
    messages = [{"role": "user", "content": "Hi"}]
    job = process(processor, messages=messages, guided_choice=["a"], chat_template_kwargs=options)
    assert job.output_parser.reasoning_format == reasoning_format and job.output_parser.has_constrained_answer
    assert (job.grammar.text == 'start: "a"') == (reasoning_format is None)


def test_prompt_logprobs_pass_through(processor):
    request = Request(("Hi",), SamplingParams(prompt_logprobs=2))
    assert processor.process_request(request, 100).sampling.prompt_logprobs == 2
