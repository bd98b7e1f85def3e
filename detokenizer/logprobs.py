"""A token's alternatives. They stay tuples, which take little room, until their event's turn in the log."""

from collections.abc import Sequence

from detokenizer.vocabulary import Vocabulary
from tokenline.protocol.events import Event

# An id, its logprob and its rank.
RankedToken = tuple[int, float, int]


def ranked_tokens(own: RankedToken, top_logprobs: Sequence[tuple[int, float]]) -> list[RankedToken]:
    """A prompt's own token first, as in vLLM, and then the likeliest others."""
    token, logprob, _ = own
    by_id = {token: own}
    for rank, (other, other_logprob) in enumerate(top_logprobs, start=1):
        by_id[other] = other, logprob if other == token else other_logprob, rank
    return list(by_id.values())


def expand_logprobs(event: Event, vocabulary: Vocabulary) -> None:
    if "top_logprobs" in event:
        event["top_logprobs"] = [
            {"token_id": token, "logprob": logprob} | byte_fields(token, vocabulary)
            for token, logprob in event["top_logprobs"]
        ]
    if event.get("prompt_logprobs"):
        event["prompt_logprobs"] = {
            str(token): {
                "logprob": logprob,
                "rank": rank,
                "decoded_token": vocabulary.piece(token).decode(errors="replace"),
            }
            for token, logprob, rank in event["prompt_logprobs"]
        }


def byte_fields(token: int, vocabulary: Vocabulary) -> Event:
    fields: Event = {"bytes": list(vocabulary.piece(token))}
    if token in vocabulary.special:
        fields["special"] = True
    return fields
