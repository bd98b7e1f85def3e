"""Turns a request into a job, or says what is wrong with it."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from transformers import AutoTokenizer

from tokenizer_workers.chat_template import ChatRenderer
from tokenizer_workers.structured_output import constraint_grammar, tool_call_grammar
from tokenline.errors import ContextLengthExceeded, InvalidRequest, StartupError, UnsupportedParameter
from tokenline.protocol.request import Chat, Grammar, Job, Prompt, Request, SamplingParams
from tokenline.runtime.grammars import Grammars
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings
from tokenline.schemas.generation import MODEL_DEFAULTS, GenerationBody
from tokenline.schemas.reading import parse_body

# Text that is cut tokenizes differently near the cut, so this many more tokens are kept than are needed.
_TRUNCATION_MARGIN_TOKENS = 64


class InputProcessor:
    def __init__(self, files: ModelFiles, settings: Settings) -> None:
        self._settings = settings
        self._tokenizer = _load_tokenizer(files, settings.trust_remote_code)
        self._chat_renderer = ChatRenderer(self._tokenizer, files.name, settings.chat_template)
        self._vocab_size: int = files.config.get("vocab_size") or len(self._tokenizer)
        self._max_chars_per_token = max(map(len, self._tokenizer.get_vocab()))
        generation_config = files.read_json("generation_config.json")
        self._default_sampling = _sampling_defaults(generation_config, files.name)
        configured_eos = generation_config.get("eos_token_id", files.config.get("eos_token_id"))
        self._eos_token_ids = self._usable_eos_token_ids(configured_eos)
        self._grammars = Grammars(files, self._vocab_size)

    def process_request(self, request: Request, max_sequence_tokens: int) -> Job:
        if self._settings.max_total_tokens:
            max_sequence_tokens = min(max_sequence_tokens, self._settings.max_total_tokens)
        sampling = self._sampling_params(request)
        grammar = self._grammar(request)
        output_parser = None
        prompts = []
        max_tokens = []
        for prompt in request.prompts:
            param = "messages" if isinstance(prompt, Chat) else "prompt"
            if isinstance(prompt, Chat):
                text = self._chat_renderer.render(prompt)
                output_parser = self._chat_renderer.output_parser_config(prompt, text, grammar is not None)
                token_ids = self._tokenize_prompt(text, request.truncate, max_sequence_tokens, param)
            elif isinstance(prompt, str):
                token_ids = self._tokenize_prompt(prompt, request.truncate, max_sequence_tokens, param)
            else:
                token_ids = prompt
            if request.truncate:
                token_ids = token_ids[-request.truncate :]
            self._check_prompt(token_ids, param)
            prompts.append(token_ids)
            max_tokens.append(_resolve_max_tokens(request, len(token_ids), max_sequence_tokens, param))
        return Job(
            prompts=tuple(prompts),
            max_tokens=tuple(max_tokens),
            sampling=sampling,
            grammar=grammar,
            output_parser=output_parser,
            tenant=request.tenant,
            traceparent=request.traceparent,
        )

    def token_ids_and_text(self, prompt: Prompt, add_special_tokens: bool) -> tuple[tuple[int, ...], str]:
        """Tokenizes text or a chat, or detokenizes ids."""
        if isinstance(prompt, tuple):
            self._check_token_ids(prompt, "tokens")
            return prompt, self._tokenizer.decode(list(prompt), clean_up_tokenization_spaces=False)
        text = prompt if isinstance(prompt, str) else self._chat_renderer.render(prompt)
        return self._encode(text, add_special_tokens), text

    def token_spans(self, text: str, add_special_tokens: bool) -> tuple[tuple[int, int], ...]:
        """The characters that each token of a text covers."""
        encoding = self._tokenizer(
            text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False
        )
        return tuple(encoding["offset_mapping"])

    def _usable_eos_token_ids(self, configured: int | list[int] | None) -> list[int]:
        from_config = configured if isinstance(configured, list) else [configured]
        candidates = [*from_config, self._tokenizer.eos_token_id]
        return [token for token in candidates if token is not None and 0 <= token < self._vocab_size]

    def _encode(self, text: str, add_special_tokens: bool) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _tokenize_prompt(
        self, text: str, truncate: int | None, max_sequence_tokens: int, param: str
    ) -> tuple[int, ...]:
        """Text that cannot fit is cut or refused first, so that no time is spent tokenizing it."""
        if truncate:
            num_tokens_kept = min(truncate, max_sequence_tokens) + _TRUNCATION_MARGIN_TOKENS
            text = text[-num_tokens_kept * self._max_chars_per_token :]
        elif len(text) > max_sequence_tokens * self._max_chars_per_token:
            raise ContextLengthExceeded(
                f"The prompt has {len(text)} characters, which cannot fit {max_sequence_tokens} tokens.",
                param,
            )
        # A chat template writes the BOS itself.
        return self._encode(text, add_special_tokens=param == "prompt")

    def _check_prompt(self, token_ids: tuple[int, ...], param: str) -> None:
        limit = self._settings.max_input_tokens
        if limit and len(token_ids) > limit:
            raise ContextLengthExceeded(
                f"The prompt has {len(token_ids)} tokens, and may have {limit}.", param
            )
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

    def _sampling_params(self, request: Request) -> SamplingParams:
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
            banned_sequences=self._banned_sequences(request),
        )

    def _banned_sequences(self, request: Request) -> tuple[tuple[int, ...], ...]:
        # A word is different tokens at the start of a line and after a space.
        variants = {*request.bad_words, *(" " + word.lstrip() for word in request.bad_words)} - {" "}
        banned = {self._encode(text, add_special_tokens=False) for text in variants}
        banned.update(request.sampling.banned_sequences)
        banned.discard(())
        self._check_token_ids([token for sequence in banned for token in sequence], "bad_words")
        return tuple(sorted(banned))

    def _grammar(self, request: Request) -> Grammar | None:
        chat = request.prompts[0] if isinstance(request.prompts[0], Chat) else None
        if request.constraint:
            param = request.constraint.param
            text = constraint_grammar(request.constraint)
            if chat and chat.tools:
                raise UnsupportedParameter(
                    f"`{param}` leaves no way to call `tools`; give one or the other.", param
                )
        elif chat and chat.required_tools:
            param = "tools"
            text = tool_call_grammar(chat)
        else:
            return None
        if request.sampling.ignore_eos or request.sampling.min_tokens:
            name = "ignore_eos" if request.sampling.ignore_eos else "min_tokens"
            raise UnsupportedParameter(f"A grammar decides where the reply ends, so `{name}` cannot.", name)
        if not self._eos_token_ids:
            raise UnsupportedParameter("This model has no EOS token with which to end a grammar.", param)
        grammar = Grammar(text, eos=self._eos_token_ids[-1])
        matcher = self._grammars.matcher(grammar.text, grammar.eos)
        # Some errors show only when the first mask is computed.
        matcher.compute_bitmask()
        if error := matcher.get_error():
            reason = " ".join(error.split())[:400]
            raise InvalidRequest(f"`{param}` cannot be enforced: {reason}", param)
        return grammar


def _load_tokenizer(files: ModelFiles, trust_remote_code: bool) -> Any:
    try:
        return AutoTokenizer.from_pretrained(files.folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise StartupError(f"Cannot load the tokenizer of {files.name}: {reason}") from error


def _sampling_defaults(generation_config: dict[str, Any], model_name: str) -> GenerationBody:
    try:
        return parse_body(GenerationBody, {name: generation_config.get(name) for name in MODEL_DEFAULTS})
    except InvalidRequest as error:
        raise StartupError(f"In the generation_config.json of {model_name}, {error}") from error


def _resolve_max_tokens(
    request: Request, num_prompt_tokens: int, max_sequence_tokens: int, prompt_param: str
) -> int:
    """The most tokens that the reply to one prompt may have."""
    tokens_left = max_sequence_tokens - num_prompt_tokens
    max_tokens = tokens_left if request.max_tokens is None else request.max_tokens
    if request.cap_max_tokens:
        max_tokens = min(max_tokens, tokens_left)
    tokens_needed = 0 if request.max_tokens == 0 else max(1, request.sampling.min_tokens, max_tokens)
    if tokens_needed <= tokens_left:
        return max_tokens
    if tokens_left < 1:
        param = prompt_param
    elif request.max_tokens:
        param = "max_tokens"
    else:
        param = "min_tokens"
    raise ContextLengthExceeded(
        f"The prompt has {num_prompt_tokens} tokens and the reply needs {tokens_needed}, "
        f"but together they may have at most {max_sequence_tokens}.",
        param,
    )
