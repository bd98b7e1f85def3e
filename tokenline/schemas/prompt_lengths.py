"""Whether a prompt and its reply fit the model. For token ids that is known before anything is stored."""

from dataclasses import replace

from tokenline.errors import ContextLengthExceeded
from tokenline.protocol.request import Prompt, Request


def check_prompt_lengths(
    request: Request, max_model_len: int | None, max_input_tokens: int | None
) -> Request:
    """Gives the request with its token-id prompts truncated, or refuses it as the tokenizer would.

    `max_model_len` is None while no worker is up. Text and chats are left for the tokenizer.
    """
    prompts: list[Prompt] = []
    for prompt in request.prompts:
        if isinstance(prompt, tuple):
            if request.truncate:
                prompt = prompt[-request.truncate :]
            check_input_length(len(prompt), max_input_tokens, "prompt")
            if max_model_len is not None:
                resolve_max_tokens(request, len(prompt), max_model_len, "prompt")
        prompts.append(prompt)
    return replace(request, prompts=tuple(prompts)) if request.truncate else request


def check_input_length(num_prompt_tokens: int, max_input_tokens: int | None, param: str) -> None:
    if max_input_tokens and num_prompt_tokens > max_input_tokens:
        raise ContextLengthExceeded(
            f"The prompt has {num_prompt_tokens} tokens, and may have {max_input_tokens}.", param
        )


def resolve_max_tokens(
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
        f"but together they may have at most {max_sequence_tokens}. "
        # Proxies and agents look for OpenAI's words, and then shorten the conversation.
        f"This model's maximum context length is {max_sequence_tokens} tokens.",
        param,
    )
