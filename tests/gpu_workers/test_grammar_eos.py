from array import array

import pytest

from gpu_workers.engine.grammar import GrammarState, JobGrammar
from tests.support.hashed_models import EOS, VOCABULARY
from tokenline.protocol.request import Grammar
from tokenline.runtime.grammars import Grammars
from tokenline.runtime.model_files import ModelFiles


@pytest.mark.parametrize("other_eos", [(), (3, 200)])
def test_every_eos_is_allowed_once_the_grammar_is_satisfied_and_none_before(hashed_model, other_eos):
    grammar = JobGrammar(Grammar("start: /a+/", EOS, other_eos), on_request=lambda _: None)
    grammar.compile(Grammars(ModelFiles(str(hashed_model)), VOCABULARY).matcher)

    def allowed_after(text):
        state = GrammarState(grammar, array("i", list(text)))
        grammar.work(seconds=60)
        bits = int.from_bytes(state.bitmask, "little")
        return bits & sum(1 << token for token in (EOS, 3, 200))

    assert allowed_after(b"") == 0
    assert allowed_after(b"a") == sum(1 << token for token in (EOS, *other_eos))
