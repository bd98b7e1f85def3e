"""Which tokenizer and template a text stage needs for a version, and whether it has them."""

from functools import lru_cache

from broker.peers import Peer
from tokenline.protocol.models import ModelSource, TextModel, TextModelStatus
from tokenline.runtime.fingerprints import fingerprint_of
from tokenline.runtime.model_options import SOURCE_OPTIONS, TEXT_OPTIONS

# In place of a TextModel's id.
OWN = ""


class TextNeed:
    def __init__(self, model: ModelSource, version: str, has_own_options: bool) -> None:
        """A default model that is as its workers' flags say takes the options from the stage's flags."""
        kept = SOURCE_OPTIONS + (TEXT_OPTIONS if has_own_options or not model.is_default else ())
        options = {name: text for name, text in model.options.items() if name in kept}
        self._model = ModelSource(model.source, options, model.is_default)
        self._tokenizer_fingerprint = version.partition("-")[0]
        self._text_options = tuple(sorted(item for item in options.items() if item[0] in TEXT_OPTIONS))

    def id_on(self, stage: Peer) -> str:
        """New weights with the same small files have the same id, and so cost a stage nothing."""
        has_files = stage.status.tokenizer_fingerprint == self._tokenizer_fingerprint
        if stage.status.role == "detokenizer":
            return OWN if has_files else self._tokenizer_fingerprint
        if has_files and self._model.is_default and not self._text_options:
            return OWN
        return _tokenizer_id(self._tokenizer_fingerprint, self._text_options, self._model.is_default)

    def to_load_on(self, stage: Peer) -> TextModel | None:
        model_id = self.id_on(stage)
        return None if model_id == OWN else TextModel(model_id, self._model, self._tokenizer_fingerprint)

    def status_on(self, stage: Peer) -> TextModelStatus | None:
        """None while it is loading."""
        if (model_id := self.id_on(stage)) == OWN:
            return TextModelStatus(stage.status.template_fingerprint)
        return stage.status.text_models.get(model_id)

    def loaded_on(self, stages: list[Peer]) -> list[Peer]:
        return [stage for stage in stages if (status := self.status_on(stage)) and not status.error]

    def errors_on(self, stages: list[Peer]) -> list[str]:
        return [
            f"The {stage.status.role} on {stage.status.host} cannot load {self._model.source}: {status.error}"
            for stage in stages
            if (status := self.status_on(stage)) and status.error
        ]


@lru_cache(1024)
def _tokenizer_id(tokenizer_fingerprint: str, options: tuple[tuple[str, str], ...], is_default: bool) -> str:
    return fingerprint_of([tokenizer_fingerprint, options, is_default])
