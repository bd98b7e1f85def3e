"""Plans grammars on small vocabularies, and tries replies against them with no server."""

import random

import numpy
from tokenizers import Tokenizer

from tests.support.scripted_server import HERMES_TEMPLATE, write_scripted_model
from tokenizer_workers.grammar_checker import GrammarChecker
from tokenizer_workers.progress import ignore_step
from tokenizer_workers.structured_output.planner import GrammarPlanner
from tokenline.protocol.reply_formats import UNTYPED_TOOL_FORMATS, OutputParserConfig
from tokenline.protocol.request import Chat
from tokenline.runtime.grammars import Grammars
from tokenline.runtime.model_files import ModelFiles

MARKERS = """
<think> </think> [THINK] [/THINK] <|channel> <channel|> <tool_call> </tool_call> [TOOL_CALLS] [ARGS]
<|python_tag|> <|tool_call|> <|/tool_call|> <|tool_call> <tool_call|> <|"|> <arg_key> </arg_key> <arg_value>
</arg_value> <function_calls> </function_calls> <|tool_call_start|> <|tool_call_end|> <|start|> <|end|>
<|channel|> <|message|> <|constrain|>
""".split()  # noqa: SIM905
MARKER_KINDS = ("special", "added", "text")


def tool(name, parameters, strict=True):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


class Vocabulary:
    def __init__(self, folder, marker_kind):
        special, added = (MARKERS if marker_kind == kind else () for kind in ("special", "added"))
        write_scripted_model(folder, HERMES_TEMPLATE, ["<eos>"], special, added)
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.eos = self.tokenizer.token_to_id("<eos>")
        self._grammars = Grammars(ModelFiles(str(folder)), self.tokenizer.get_vocab_size())
        checker = GrammarChecker(self._grammars, self.eos, self.tokenizer.get_vocab())
        self.planner = GrammarPlanner(checker, ignore_step)

    def plan(self, tools=(), form=None, tool_format=None, reasoning=None, is_open=False, **chat_fields):
        functions = [each["function"] for each in tools] if tool_format in UNTYPED_TOOL_FORMATS else []
        config = OutputParserConfig(
            starts_in_reasoning=is_open,
            tool_format=tool_format,
            reasoning_format="harmony" if tool_format == "harmony" else reasoning,
            tool_parameters={function["name"]: function["parameters"] for function in functions},
        )
        return self.planner.chat_reply(Chat((), tools=tuple(tools), **chat_fields), form, config, True)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def allows(self, grammar, reply):
        """`reply` is text or tokens, and must be able to end there."""
        matcher = self._grammars.matcher(grammar, self.eos)
        for token in [*(self.encode(reply) if isinstance(reply, str) else reply), self.eos]:
            bitmask = matcher.compute_bitmask()
            assert not matcher.get_error()
            if not bitmask[token // 8] >> token % 8 & 1:
                return False
            matcher.consume_tokens([token])
        return True

    def random_reply(self, grammar, beginning, seed, max_tokens=1500):
        """Goes on from `beginning` at random, leaning to what ends a value. None if it never ends."""
        generator = random.Random(seed)
        matcher = self._grammars.matcher(grammar, self.eos)
        tokens = self.encode(beginning)
        matcher.consume_tokens(tokens)
        closers = [self.encode(text) for text in ["\n</parameter>", "</arg_value>", '<|"|>', *"\"']}),"]]
        while len(tokens) < max_tokens:
            bits = numpy.unpackbits(
                numpy.frombuffer(matcher.compute_bitmask(), numpy.uint8), bitorder="little"
            )
            assert not matcher.get_error(), self.tokenizer.decode(tokens, skip_special_tokens=False)
            if bits[self.eos]:
                return self.tokenizer.decode(tokens, skip_special_tokens=False)
            allowed = numpy.flatnonzero(bits).tolist()
            step = [generator.choice([token for token in allowed if not 127 < token < 256] or allowed)]
            possible = [closer for closer in closers if matcher.validate_tokens(closer) == len(closer)]
            if possible and generator.random() < 0.3:
                step = generator.choice(possible)
            matcher.consume_tokens(step)
            tokens += step
        return None
