import pytest

from gpu_workers.engine.grammar_warm_up import warm_up_grammars
from tests.support import checkpoints
from tokenizer_workers.input_processor import InputProcessor
from tokenline.protocol.request import Constraint, Request
from tokenline.runtime.grammars import Grammars
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings


def check_warm_up(model):
    files = ModelFiles(str(model))
    request = Request(("Hi",), max_tokens=1, constraint=Constraint("guided_regex", regex="a"))
    job = InputProcessor(files, Settings()).process_request(request, 99)
    grammars, warmed = Grammars(files, files.config["vocab_size"]), []
    warm_up_grammars(files, lambda text, eos: warmed.append((eos, grammars.matcher(text, eos).get_error())))
    assert warmed == [(job.grammar.eos, "")]


def test_it_indexes_the_vocabulary_that_jobs_will_use(tiny_model):
    check_warm_up(tiny_model)


@pytest.mark.slow
@pytest.mark.parametrize("model", [checkpoints.SMOL, checkpoints.GPT2])
def test_it_does_so_for_real_tokenizers(model):
    check_warm_up(model)


def test_a_tokenizer_that_llguidance_cannot_read_does_not_stop_a_worker(tiny_model):
    def refuse(text, eos):
        raise ValueError("unsupported decoder")

    warm_up_grammars(ModelFiles(str(tiny_model)), refuse)
