"""Turns a request into a job, or says what is wrong with it."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from transformers import AutoTokenizer

from tokenline.bodies import MODEL_DEFAULTS, GenerationBody, parse_body
from tokenline.errors import ContextLengthExceeded, InvalidRequest, StartupError
from tokenline.model_files import ModelFiles
from tokenline.request import Chat, Job, Prompt, Request, Sampling


class Preparer:
    def __init__(self, files: ModelFiles) -> None:
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise StartupError(f"Cannot load the tokenizer of {files.name}: {reason}") from error
        self._name = files.name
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
        self._eos = {token for token in listed if token is not None and 0 <= token < self._vocabulary}

    def prepare(self, request: Request, max_sequence_tokens: int) -> Job:
        sampling = self._sampling(request)
        prompts, max_tokens = [], []
        for prompt in request.prompts:
            field = "messages" if isinstance(prompt, Chat) else "prompt"
            ids = self._ids(prompt, field, max_sequence_tokens)
            if not ids:
                raise InvalidRequest(f"`{field}` has no tokens.", field)
            self._check_ids(ids, field)
            room = max_sequence_tokens - len(ids)
            wanted = request.max_tokens or max(1, sampling.min_tokens)
            if wanted > room:
                raise ContextLengthExceeded(
                    f"The prompt has {len(ids)} tokens and the reply needs {wanted}, "
                    f"but together they may have at most {max_sequence_tokens}.",
                    field if room < 1 else "max_tokens" if request.max_tokens else "min_tokens",
                )
            prompts.append(ids)
            max_tokens.append(request.max_tokens or room)
        return Job(tuple(prompts), tuple(max_tokens), sampling)

    def _sampling(self, request: Request) -> Sampling:
        given = request.sampling
        self._check_ids([token for token, _ in given.logit_bias], "logit_bias")
        self._check_ids(given.stop_token_ids, "stop_token_ids")
        defaults = {name: getattr(self._defaults, name) for name in request.unset}
        stop_ids = set(given.stop_token_ids) | (set() if given.ignore_eos else self._eos)
        return replace(given, **defaults, stop_token_ids=tuple(sorted(stop_ids)))

    def _check_ids(self, ids: Collection[int], field: str) -> None:
        if ids and max(ids) >= self._vocabulary:
            raise InvalidRequest(
                f"`{field}` has the token id {max(ids)}, and the model's ids end at {self._vocabulary - 1}.",
                field,
            )

    def _ids(self, prompt: Prompt, field: str, limit: int) -> tuple[int, ...]:
        if isinstance(prompt, tuple):
            return prompt
        text = prompt if isinstance(prompt, str) else self._render(prompt)
        if len(text) > limit * self._longest_token:
            raise ContextLengthExceeded(
                f"The prompt has {len(text)} characters, which cannot fit the limit of {limit} tokens.", field
            )
        # A chat template writes its own BOS.
        return tuple(self._tokenizer.encode(text, add_special_tokens=isinstance(prompt, str), verbose=False))

    def _render(self, chat: Chat) -> str:
        template = self._tokenizer.chat_template
        if not template:
            raise InvalidRequest(f"{self._name} has no chat template; send a `prompt` instead.", "messages")
        messages = [
            message | {"role": "system"}
            if message["role"] == "developer" and "developer" not in template
            else message
            for message in chat.messages
        ]
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
            )
        except Exception as error:
            # A template is the model's code, and may raise anything at a conversation it dislikes.
            raise InvalidRequest(
                f"The chat template refused `messages`: {error}"[:500], "messages"
            ) from error
        return text
