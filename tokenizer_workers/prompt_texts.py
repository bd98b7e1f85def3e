"""Finds the part of a prompt's text that each token stands for, so that `echo` can give it back verbatim."""

from collections.abc import Sequence
from itertools import accumulate

from tokenizer_workers.progress import OnStep
from tokenizer_workers.text_encoder import TextEncoder
from tokenline.protocol.request import PromptText, Request


def echoed_texts(
    request: Request, prompts: Sequence[tuple[int, ...]], encoder: TextEncoder, on_step: OnStep
) -> dict[int, PromptText]:
    """Leaves out a prompt that was truncated: what is left of it is echoed as its tokens decode."""
    if not request.sampling.echo:
        return {}
    texts = {}
    for index, (text, token_ids) in enumerate(zip(request.prompts, prompts, strict=True)):
        if not isinstance(text, str) or len(token_ids) == request.truncate:
            continue
        tokens = encoder.encode(
            text, "prompt", on_step, add_special_tokens=request.add_special_tokens, with_spans=True
        )
        if tuple(tokens.ids) == token_ids:
            # Spans can overlap and leave gaps, and an added BOS or EOS has none.
            stops = accumulate(tokens.spans[1:-2:2], max)
            texts[index] = PromptText(text, boundaries=(0, *stops, len(text)))
    return texts
