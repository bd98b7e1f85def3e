"""Turns a request into a job, or says what is wrong with it."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from transformers import AutoTokenizer

from tokenizer_workers.chat import ChatRenderer
from tokenizer_workers.grammar_text import constraint_grammar, tool_call_grammar
from tokenline.errors import ContextLengthExceeded, InvalidRequest, StartupError, UnsupportedParameter
from tokenline.protocol.request import Chat, Grammar, Job, Prompt, Request, SamplingParams
from tokenline.runtime.grammars import Grammars
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings
from tokenline.schemas.generation import MODEL_DEFAULTS, GenerationBody
from tokenline.schemas.reading import parse_body


class InputProcessor:
    def __init__(self, files: ModelFiles, settings: Settings) -> None:
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(
                files.folder, trust_remote_code=settings.trust_remote_code
            )
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise StartupError(f"Cannot load the tokenizer of {files.name}: {reason}") from error
        self._settings = settings
        self._chats = ChatRenderer(self._tokenizer, files.name, settings.chat_template)
        self._vocabulary: int = files.config.get("vocab_size") or len(self._tokenizer)
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        generation = files.read_json("generation_config.json")
        try:
            self._defaults = parse_body(
                GenerationBody, {name: generation.get(name) for name in MODEL_DEFAULTS}
            )
        except InvalidRequest as error:
            raise StartupError(f"In the generation_config.json of {files.name}, {error}") from error
        eos = generation.get("eos_token_id", files.config.get("eos_token_id"))
        listed = [*(eos if isinstance(eos, list) else [eos]), self._tokenizer.eos_token_id]
        self._eos = [token for token in listed if token is not None and 0 <= token < self._vocabulary]
        self._grammars = Grammars(files, self._vocabulary)

    def prepare(self, request: Request, max_sequence_tokens: int) -> Job:
        sampling, grammar, markup = self._sampling(request), self._grammar(request), None
        max_sequence_tokens = min(max_sequence_tokens, self._settings.max_total_tokens or max_sequence_tokens)
        prompts, max_tokens = [], []
        for prompt in request.prompts:
            field, text = "prompt", prompt
            if isinstance(text, Chat):
                field, chat, text = "messages", text, self._chats.render(text)
                markup = self._chats.markup(chat, text, constrained=grammar is not None)
            if request.truncate and isinstance(text, str):
                # No more than this can survive, so the rest need not be tokenized.
                text = text[-(min(request.truncate, max_sequence_tokens) + 64) * self._longest_token :]
            elif isinstance(text, str) and len(text) > max_sequence_tokens * self._longest_token:
                raise ContextLengthExceeded(
                    f"The prompt has {len(text)} characters, which cannot fit {max_sequence_tokens} tokens.",
                    field,
                )
            # A chat template writes its own BOS.
            ids = self._encode(text, field == "prompt") if isinstance(text, str) else text
            ids = ids[-(request.truncate or 0) :]
            if len(ids) > (self._settings.max_input_tokens or len(ids)):
                raise ContextLengthExceeded(
                    f"The prompt has {len(ids)} tokens, and may have {self._settings.max_input_tokens}.",
                    field,
                )
            if not ids:
                raise InvalidRequest(f"`{field}` has no tokens.", field)
            self._check_ids(ids, field)
            room = max_sequence_tokens - len(ids)
            most = room if request.max_tokens is None else request.max_tokens
            most = min(most, room) if request.cap_max_tokens else most
            wanted = 0 if request.max_tokens == 0 else max(1, sampling.min_tokens, most)
            if wanted > room:
                raise ContextLengthExceeded(
                    f"The prompt has {len(ids)} tokens and the reply needs {wanted}, "
                    f"but together they may have at most {max_sequence_tokens}.",
                    field if room < 1 else "max_tokens" if request.max_tokens else "min_tokens",
                )
            prompts.append(ids)
            max_tokens.append(most)
        return Job(
            tuple(prompts), tuple(max_tokens), sampling, grammar, markup, request.tenant, request.traceparent
        )

    def look_up(self, prompt: Prompt, add_special_tokens: bool) -> tuple[tuple[int, ...], str]:
        """A prompt as ids and as text."""
        if isinstance(prompt, tuple):
            self._check_ids(prompt, "tokens")
            return prompt, self._tokenizer.decode(list(prompt), clean_up_tokenization_spaces=False)
        text = prompt if isinstance(prompt, str) else self._chats.render(prompt)
        return self._encode(text, add_special_tokens), text

    def spans(self, text: str, add_special_tokens: bool) -> tuple[tuple[int, int], ...]:
        """The characters that each token of a text covers."""
        options = {"add_special_tokens": add_special_tokens, "return_offsets_mapping": True, "verbose": False}
        return tuple(self._tokenizer(text, **options)["offset_mapping"])

    def _encode(self, text: str, add_special_tokens: bool) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _sampling(self, request: Request) -> SamplingParams:
        given = request.sampling
        self._check_ids([token for token, _ in given.logit_bias], "logit_bias")
        self._check_ids(given.stop_token_ids, "stop_token_ids")
        defaults = {name: getattr(self._defaults, name) for name in request.unset}
        stop_ids = {*given.stop_token_ids, *(() if given.ignore_eos else self._eos)}
        # A word is different tokens at the start of a line and after a space.
        spellings = {
            text for word in request.bad_words for text in (word, " " + word.lstrip()) if text != " "
        }
        banned = tuple(
            sorted({self._encode(text, False) for text in spellings}.union(given.banned_sequences) - {()})
        )
        self._check_ids([token for sequence in banned for token in sequence], "bad_words")
        return replace(given, **defaults, stop_token_ids=tuple(sorted(stop_ids)), banned_sequences=banned)

    def _grammar(self, request: Request) -> Grammar | None:
        chat = request.prompts[0] if isinstance(request.prompts[0], Chat) else None
        if request.constraint:
            param, text = request.constraint.param, constraint_grammar(request.constraint)
            if chat and chat.tools:
                raise UnsupportedParameter(
                    f"`{param}` leaves no way to call `tools`; give one or the other.", param
                )
        elif chat and chat.required_tools:
            param, text = "tools", tool_call_grammar(chat)
        else:
            return None
        for name in ("ignore_eos", "min_tokens"):
            if getattr(request.sampling, name):
                raise UnsupportedParameter(
                    f"A grammar decides where the reply ends, so `{name}` cannot.", name
                )
        if not self._eos:
            raise UnsupportedParameter("This model has no EOS token with which to end a grammar.", param)
        matcher = self._grammars.matcher(text, self._eos[-1])
        matcher.compute_bitmask()
        if problem := matcher.get_error():
            raise InvalidRequest(f"`{param}` cannot be enforced: {' '.join(problem.split())[:400]}", param)
        return Grammar(text, self._eos[-1])

    def _check_ids(self, ids: Collection[int], field: str) -> None:
        if ids and max(ids) >= self._vocabulary:
            raise InvalidRequest(
                f"`{field}` has the token id {max(ids)}, and the model's ids end at {self._vocabulary - 1}.",
                field,
            )
