"""Turns a request into a job, or says what is wrong with it."""

from array import array
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy

from tokenizer_workers import loading
from tokenizer_workers.chat_template import ChatRenderer
from tokenizer_workers.grammar_checker import GrammarChecker
from tokenizer_workers.progress import OnStep, ignore_step
from tokenizer_workers.prompt_texts import echoed_texts
from tokenizer_workers.structured_output.planner import GrammarPlanner, grammar_param
from tokenizer_workers.structured_output.reasoning import ReasoningHabit
from tokenizer_workers.text_encoder import TextEncoder, Tokens, TooManyTokens
from tokenline.errors import ContextLengthExceeded, InvalidRequest, StartupError, UnsupportedParameter
from tokenline.protocol.request import TEXT_RULES, Chat, Grammar, Job, Request, SamplingParams
from tokenline.runtime.grammars import Grammars
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings
from tokenline.schemas.generation import MODEL_DEFAULTS, GenerationBody
from tokenline.schemas.limits import MAX_PROMPT_TOKENS
from tokenline.schemas.prompt_lengths import check_input_length, resolve_max_tokens
from tokenline.schemas.reading import parse_body

# In the text that a chat template writes, or that ids are turned into.
MAX_TEXT_CHARACTERS = 1 << 24
# A prompt that is too long is still counted this far, or to twice the context, for its refusal to say.
_MIN_COUNTED_TOKENS = 1 << 16
# Text that is cut tokenizes differently near the cut, so this many more tokens are kept than are needed.
_TRUNCATION_MARGIN_TOKENS = 64


class InputProcessor:
    def __init__(self, files: ModelFiles, settings: Settings) -> None:
        self._settings = settings
        self._tokenizer = loading.load_tokenizer(files, settings.trust_remote_code)
        self._chat_renderer = ChatRenderer(self._tokenizer, files.name, settings)
        self._reasoning_habit = ReasoningHabit(self._tokenizer.chat_template, settings)
        self._vocab_size = loading.vocab_size(files) or len(self._tokenizer)
        vocabulary: dict[str, int] = self._tokenizer.get_vocab()
        self._max_chars_per_token = max(map(len, vocabulary))
        self._token_lengths = _token_lengths(vocabulary, self._vocab_size)
        self._encoder = TextEncoder(self._tokenizer, self._max_chars_per_token)
        self._default_sampling = _sampling_defaults(files)
        self._eos_token_ids = self._usable_eos_token_ids(loading.eos_token_ids(files))
        self._grammar_checker = None
        if self._eos_token_ids:
            grammars = Grammars(files, self._vocab_size)
            self._grammar_checker = GrammarChecker(grammars, self._eos_token_ids[-1], vocabulary)

    def log_template_choices(self) -> None:
        self._chat_renderer.log_choices()

    def process_request(
        self, request: Request, max_sequence_tokens: int, on_step: OnStep = ignore_step
    ) -> Job:
        if self._settings.max_total_tokens:
            max_sequence_tokens = min(max_sequence_tokens, self._settings.max_total_tokens)
        sampling = self._sampling_params(request, on_step)
        planner = self._grammar_planner(request, on_step)
        grammar_text = None
        output_parser = None
        prompts = []
        max_tokens = []
        num_prompt_tokens = 0
        for prompt in request.prompts:
            param = "messages" if isinstance(prompt, Chat) else "prompt"
            token_ids: Sequence[int]
            if isinstance(prompt, Chat):
                text = self._render(prompt, on_step)
                output_parser = self._chat_renderer.output_parser_config(prompt, text)
                if planner:
                    may_reason = self._reasoning_habit.may_reason(output_parser, prompt, text)
                    plan = planner.chat_reply(prompt, request.constraint, output_parser, may_reason)
                    grammar_text, output_parser = plan.grammar, plan.output_parser
                token_ids = self._tokenize_prompt(text, request, max_sequence_tokens, param, on_step)
            elif isinstance(prompt, str):
                token_ids = self._tokenize_prompt(prompt, request, max_sequence_tokens, param, on_step)
            else:
                token_ids = prompt
            if request.truncate:
                token_ids = token_ids[-request.truncate :]
            self._check_prompt(token_ids, param)
            max_tokens.append(resolve_max_tokens(request, len(token_ids), max_sequence_tokens, param))
            num_prompt_tokens += len(token_ids)
            if num_prompt_tokens > MAX_PROMPT_TOKENS:
                raise InvalidRequest(
                    f"`{param}` is over the limit of {MAX_PROMPT_TOKENS} tokens in all.", param
                )
            prompts.append(tuple(token_ids))
        if planner and request.constraint and grammar_text is None:
            grammar_text = planner.answer(request.constraint)
        return Job(
            prompts=tuple(prompts),
            max_tokens=tuple(max_tokens),
            sampling=sampling,
            grammar=None if grammar_text is None else self._ended_by_any_eos(grammar_text),
            output_parser=output_parser,
            tenant=request.tenant,
            traceparent=request.traceparent,
            text_rules=TEXT_RULES,
            # Only a fast tokenizer says where its tokens are in the text.
            prompt_texts=echoed_texts(request, prompts, self._encoder, on_step)
            if self._tokenizer.is_fast
            else {},
        )

    def tokenize(
        self,
        prompt: str | Chat,
        add_special_tokens: bool,
        with_spans: bool = False,
        on_step: OnStep = ignore_step,
    ) -> Tokens:
        """Spans are in bytes of UTF-8."""
        param = "messages" if isinstance(prompt, Chat) else "prompt"
        text = self._render(prompt, on_step) if isinstance(prompt, Chat) else prompt
        try:
            tokens = self._encoder.encode(
                text,
                param,
                on_step,
                add_special_tokens=add_special_tokens,
                max_tokens=MAX_PROMPT_TOKENS,
                with_spans=with_spans,
            )
        except TooManyTokens:
            raise InvalidRequest(
                f"`{param}` is over the limit of {MAX_PROMPT_TOKENS} tokens.", param
            ) from None
        return Tokens(tokens.ids, _byte_positions(text, tokens.spans)) if with_spans else tokens

    def detokenize(self, token_ids: Sequence[int], on_step: OnStep = ignore_step) -> str:
        self._check_token_ids(token_ids, "tokens")
        max_characters = sum(map(self._token_lengths.__getitem__, token_ids))
        if max_characters > MAX_TEXT_CHARACTERS:
            raise InvalidRequest(
                f"The text of `tokens` is over the limit of {MAX_TEXT_CHARACTERS} characters.", "tokens"
            )
        on_step("tokens", max_characters)
        text: str = self._tokenizer.decode(list(token_ids), clean_up_tokenization_spaces=False)
        return text

    def _usable_eos_token_ids(self, configured: list[int]) -> list[int]:
        candidates = [*configured, self._tokenizer.eos_token_id]
        return [token for token in candidates if token is not None and 0 <= token < self._vocab_size]

    def _render(self, chat: Chat, on_step: OnStep) -> str:
        on_step("messages", len(chat.messages))
        text = self._chat_renderer.render(chat)
        if len(text) > MAX_TEXT_CHARACTERS:
            raise ContextLengthExceeded(
                f"The chat template makes {len(text)} characters of `messages`, "
                f"and the limit is {MAX_TEXT_CHARACTERS}.",
                "messages",
            )
        return text

    def _tokenize_prompt(
        self, text: str, request: Request, max_sequence_tokens: int, param: str, on_step: OnStep
    ) -> Sequence[int]:
        """Text that cannot fit is cut or refused first, so that no time is spent tokenizing it."""
        truncate = request.truncate
        if truncate:
            num_tokens_kept = min(truncate, max_sequence_tokens) + _TRUNCATION_MARGIN_TOKENS
            text = text[-num_tokens_kept * self._max_chars_per_token :]
        elif len(text) > max_sequence_tokens * self._max_chars_per_token:
            raise ContextLengthExceeded(
                f"The prompt has {len(text)} characters, which cannot fit {max_sequence_tokens} tokens.",
                param,
            )
        max_counted = max(2 * max_sequence_tokens, _MIN_COUNTED_TOKENS)
        is_cut_short_enough = truncate is not None and truncate <= max_counted
        try:
            tokens = self._encoder.encode(
                text,
                param,
                on_step,
                # A chat template writes the BOS itself.
                add_special_tokens=param == "prompt" and request.add_special_tokens,
                max_tokens=None if is_cut_short_enough else max_counted,
            )
        except TooManyTokens:
            raise ContextLengthExceeded(
                f"The prompt has more than {max_counted} tokens, and may have at most {max_sequence_tokens}.",
                param,
            ) from None
        return tokens.ids

    def _check_prompt(self, token_ids: Sequence[int], param: str) -> None:
        check_input_length(len(token_ids), self._settings.max_input_tokens, param)
        if not token_ids:
            raise InvalidRequest(f"`{param}` has no tokens.", param)
        self._check_token_ids(token_ids, param)

    def _check_token_ids(self, token_ids: Collection[int], param: str) -> None:
        if token_ids and max(token_ids) >= self._vocab_size:
            raise InvalidRequest(
                f"`{param}` has the token id {max(token_ids)}, "
                f"and the model's ids end at {self._vocab_size - 1}.",
                param,
            )

    def _sampling_params(self, request: Request, on_step: OnStep) -> SamplingParams:
        """The request's, with the model's defaults and EOS tokens added, and its bad words as tokens."""
        sampling = request.sampling
        self._check_token_ids([token for token, _ in sampling.logit_bias], "logit_bias")
        self._check_token_ids(sampling.stop_token_ids, "stop_token_ids")
        defaults = {name: getattr(self._default_sampling, name) for name in request.unset}
        stop_token_ids = set(sampling.stop_token_ids)
        if not sampling.ignore_eos:
            stop_token_ids.update(self._eos_token_ids)
        return replace(
            sampling,
            **defaults,
            stop_token_ids=tuple(sorted(stop_token_ids)),
            banned_sequences=self._banned_sequences(request, on_step),
        )

    def _banned_sequences(self, request: Request, on_step: OnStep) -> tuple[tuple[int, ...], ...]:
        # A word is different tokens at the start of a line and after a space.
        variants = {*request.bad_words, *(" " + word.lstrip() for word in request.bad_words)} - {" "}
        banned = {
            tuple(self._encoder.encode(text, "bad_words", on_step, add_special_tokens=False).ids)
            for text in variants
        }
        banned.update(request.sampling.banned_sequences)
        banned.discard(())
        self._check_token_ids([token for sequence in banned for token in sequence], "bad_words")
        return tuple(sorted(banned))

    def _grammar_planner(self, request: Request, on_step: OnStep) -> GrammarPlanner | None:
        """None if the request needs no grammar."""
        chat = request.prompts[0] if isinstance(request.prompts[0], Chat) else None
        param = grammar_param(request.constraint, chat)
        if param is None:
            return None
        if request.sampling.ignore_eos or request.sampling.min_tokens:
            name = "ignore_eos" if request.sampling.ignore_eos else "min_tokens"
            raise UnsupportedParameter(f"A grammar decides where the reply ends, so `{name}` cannot.", name)
        if self._grammar_checker is None:
            raise UnsupportedParameter("This model has no EOS token with which to end a grammar.", param)
        return GrammarPlanner(self._grammar_checker, on_step)

    def _ended_by_any_eos(self, grammar: str) -> Grammar:
        eos = self._eos_token_ids[-1]
        return Grammar(grammar, eos, other_eos=tuple(sorted(set(self._eos_token_ids) - {eos})))


def _token_lengths(vocabulary: dict[str, int], vocab_size: int) -> "array[int]":
    lengths = array("i", [0]) * vocab_size
    for token, token_id in vocabulary.items():
        if token_id < vocab_size:
            lengths[token_id] = len(token)
    return lengths


def _byte_positions(text: str, character_positions: "array[int]") -> "array[int]":
    if text.isascii():
        return character_positions
    # One more byte stands for the end of the text.
    utf8 = numpy.frombuffer(text.encode() + b" ", numpy.uint8)
    character_starts = numpy.flatnonzero(utf8 & 0xC0 != 0x80).astype(numpy.int32)
    return array("i", character_starts[numpy.frombuffer(character_positions, numpy.int32)].tobytes())


def _sampling_defaults(files: ModelFiles) -> GenerationBody:
    generation_config = files.read_json("generation_config.json")
    try:
        return parse_body(GenerationBody, {name: generation_config.get(name) for name in MODEL_DEFAULTS})
    except InvalidRequest as error:
        source = "`general.sampling` keys" if files.is_gguf else "generation_config.json"
        raise StartupError(f"In the {source} of {files.name}, {error}") from error
