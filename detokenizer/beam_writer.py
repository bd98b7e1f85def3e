"""Makes the `beams` and `token` events of one beam search."""

import codecs
from collections.abc import Iterator

from detokenizer.choice_writer import ChoiceWriter
from detokenizer.vocabulary import Vocabulary
from tokenline.protocol.events import Event
from tokenline.protocol.messages import BeamStep, LiveBeam
from tokenline.protocol.request import Job


class BeamWriter:
    def __init__(self, request_id: str, prompt_index: int, job: Job, vocabulary: Vocabulary) -> None:
        self._prompt_index = prompt_index
        self._vocabulary = vocabulary
        first_choice = prompt_index * job.sampling.n
        self._choices = {
            index: ChoiceWriter(request_id, index, job, vocabulary)
            for index in range(first_choice, first_choice + job.sampling.n)
        }
        # Of each live beam, the bytes of a character that it has not finished.
        self._partial_characters = [b""]

    @property
    def finished(self) -> bool:
        return all(choice.finished for choice in self._choices.values())

    def write(self, step: BeamStep) -> Iterator[Event | None]:
        """Gives None for a token after its choice's stop string. A search's last step can have very many."""
        if step.beams:
            yield self._beams_event(step.beams)
        for token in step.tokens:
            choice = self._choices[token.choice]
            if choice.finished:
                yield None
                continue
            event = choice.write(token.token_id, token.logprob, token.top_logprobs, token.finish_reason)
            if token.score is not None:
                event["score"] = token.score
            yield event

    def _beams_event(self, live_beams: tuple[LiveBeam, ...]) -> Event:
        beams = []
        partial_characters = []
        for beam in live_beams:
            raw = self._partial_characters[beam.parent] + self._vocabulary.piece(beam.token_id)
            text, num_decoded = codecs.utf_8_decode(raw, "replace", False)
            partial_characters.append(raw[num_decoded:])
            beams.append(vars(beam) | {"text": text})
        self._partial_characters = partial_characters
        return {"type": "beams", "prompt": self._prompt_index, "beams": beams}
