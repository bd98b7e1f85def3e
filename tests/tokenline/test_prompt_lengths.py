"""Token-id prompts get the tokenizer's verdict before they are stored."""

from itertools import product

import pytest

from tokenizer_workers.input_processor import InputProcessor
from tokenline.errors import ContextLengthExceeded
from tokenline.protocol.request import Request, SamplingParams
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings
from tokenline.schemas.prompt_lengths import check_prompt_lengths


def outcome(function, *arguments):
    try:
        return function(*arguments).prompts
    except ContextLengthExceeded as error:
        return error.to_record()


@pytest.mark.parametrize("max_input_tokens", [None, 8])
def test_it_agrees_with_the_tokenizer(hashed_model, max_input_tokens):
    processor = InputProcessor(ModelFiles(str(hashed_model)), Settings(max_input_tokens=max_input_tokens))
    options = product([8, 9, 10, 11], [None, 0, 1, 5], [0, 3], [None, 4, 10], [False, True])
    for length, max_tokens, min_tokens, truncate, cap_max_tokens in options:
        request = Request(
            prompts=((1,), tuple(range(length))),
            sampling=SamplingParams(min_tokens=min_tokens),
            max_tokens=max_tokens,
            truncate=truncate,
            cap_max_tokens=cap_max_tokens,
        )
        expected = outcome(processor.process_request, request, 10)
        assert outcome(check_prompt_lengths, request, 10, max_input_tokens) == expected


def test_with_no_worker_only_the_setting_counts():
    request = Request(prompts=((1,) * 100,))
    assert check_prompt_lengths(request, None, None) == request
    with pytest.raises(ContextLengthExceeded, match="may have 99"):
        check_prompt_lengths(request, None, 99)


def test_text_is_left_for_the_tokenizer():
    request = Request(prompts=("a" * 100,), truncate=50)
    assert check_prompt_lengths(request, 10, 10) == request
