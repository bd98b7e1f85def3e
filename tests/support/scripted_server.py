"""A server whose model writes what a test tells it to, through the real stages. It starts without torch."""

import json

from tokenizers import Tokenizer

from tests.support import hashed_models
from tests.support.processes import GatedServer, ToyServer

# ChatML, with tools in Hermes's form. With `enable_thinking`, it opens the reply's reasoning.
HERMES_TEMPLATE = """\
{%- if tools %}<|im_start|>system
Call with <tool_call>{"name": ..., "arguments": ...}</tool_call>. Tools: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>
{{ {"name": call.function.name, "arguments": call.function.arguments} | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking %}<think>{% endif %}{% endif %}"""


def write_scripted_model(folder, template, eos_tokens, special_tokens, added_tokens):
    """Every byte is a token, and so is each marker. Only a toy worker can run it."""
    hashed_models.write_model(folder, "llama")
    content = json.loads((folder / "tokenizer.json").read_text())
    vocab = {piece: token for piece, token in content["model"]["vocab"].items() if token < 256}
    content |= {"added_tokens": [], "model": {"type": "BPE", "vocab": vocab, "merges": []}}
    tokenizer = Tokenizer.from_str(json.dumps(content))
    tokenizer.add_special_tokens([*eos_tokens, *special_tokens])
    tokenizer.add_tokens(list(added_tokens))
    tokenizer.save(str(folder / "tokenizer.json"))

    def update(name, **values):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | values))

    eos_ids = [tokenizer.token_to_id(token) for token in eos_tokens]
    update("config.json", eos_token_id=eos_ids, vocab_size=tokenizer.get_vocab_size())
    update("tokenizer_config.json", eos_token=eos_tokens[0], chat_template=template)
    return folder


class ScriptedServer(GatedServer):
    worker_module = "tests.support.scripted_worker"

    def __init__(
        self,
        folder,
        template=HERMES_TEMPLATE,
        eos_tokens=("<|im_end|>",),
        special_tokens=("<|im_start|>",),
        added_tokens=("<think>", "</think>", "<tool_call>", "</tool_call>"),
        **settings,
    ):
        model = write_scripted_model(folder / "scripted", template, eos_tokens, special_tokens, added_tokens)
        super().__init__(folder, model=model, **settings)
        self.script("")

    __exit__ = ToyServer.__exit__

    def script(self, reply, when=None):
        """`when` has other replies, each by a regex. The first that is found in the prompt's text wins."""
        (self.folder / "script.json").write_text(json.dumps([*(when or {}).items(), ("", reply)]))

    @property
    def last_prompt(self):
        return (self.folder / "last-prompt").read_text()
