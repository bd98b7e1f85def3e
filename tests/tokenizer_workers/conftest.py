import pytest

from tests.support.grammar_replies import MARKER_KINDS, Vocabulary


@pytest.fixture(scope="session")
def vocabularies(tmp_path_factory):
    return {kind: Vocabulary(tmp_path_factory.mktemp(kind), kind) for kind in MARKER_KINDS}


@pytest.fixture(params=MARKER_KINDS)
def any_vocabulary(vocabularies, request):
    """Its markers are special tokens, added tokens or plain text."""
    return vocabularies[request.param]


@pytest.fixture
def vocabulary(vocabularies):
    return vocabularies["special"]
