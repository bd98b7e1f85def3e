"""Small chat templates, each with one habit of real ones, and conversations to give them."""

import json

from transformers import PreTrainedTokenizerFast

from tests.support.small_tokenizers import byte_level_tokenizer
from tokenizer_workers.chat_template import ChatRenderer
from tokenline.runtime.settings import Settings

TOOLS = tuple(
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"Finds the {name}",
            "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
        },
    }
    for name in ("weather", "time")
)
LIST_TOOLS = "{% for t in tools or [] %}(tool {{ t.function.name }}){% endfor %}"
WRITE_CALL = "<tool_call>{{ c.function | tojson }}</tool_call>"
ALTERNATES = (
    "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('must alternate') }}{% endif %}"
)
# As in Mistral's, calls and results are outside the alternation.
ALTERNATES_AROUND_CALLS = (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls %}" + ALTERNATES + "{% endfor %}"
)


def template(before=LIST_TOOLS, check="", content="{{ m.content }}", call=WRITE_CALL, only="true", after=""):
    """Writes each message `m` as [role:content], with each of its calls `c` after the content."""
    calls = "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}"
    turn = "[{{ m.role }}:" + content + calls + "]"
    return before + "{% for m in messages if " + only + " %}" + check + turn + "{% endfor %}" + after


def refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('not like this') }}{% endif %}"


def make_tokenizer(source, added_tokens=()):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=byte_level_tokenizer(), bos_token="<s>", eos_token="</s>", chat_template=source
    )
    tokenizer.add_tokens(list(added_tokens))
    return tokenizer


def make_renderer(source, added_tokens=(), **settings):
    return ChatRenderer(make_tokenizer(source, added_tokens), "model", Settings(**settings))


def say(role, content="", **fields):
    return {"role": role, "content": content, **fields}


def call(call_id, name="weather", arguments=None):
    function = {"name": name, "arguments": json.dumps({"city": "Paris"}) if arguments is None else arguments}
    return {"type": "function", "function": function} | ({"id": call_id} if call_id else {})


def result(call_id, content):
    return say("tool", content, **({"tool_call_id": call_id} if call_id else {}))


QUESTION = say("user", "Where?")
CALLS = [call("call_of_the_weather"), call("call_of_the_time", "time", '{"city": "Rome"}')]
RESULTS = (result("call_of_the_weather", "Sunny"), result("call_of_the_time", "Noon"))
ONE_CALL = (QUESTION, say("assistant", tool_calls=CALLS[:1]), RESULTS[0])
TWO_CALLS = (QUESTION, say("assistant", tool_calls=CALLS), *RESULTS)
