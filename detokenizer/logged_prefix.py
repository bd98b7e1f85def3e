"""What recovery keeps of logged events, and the check that a rerun makes the same ones again."""

import zlib

from tokenline.protocol.events import Event
from tokenline.protocol.token_ids import CHOICE_FINISHED, pack_token_ids


def packed_tokens(events: list[Event]) -> bytes:
    numbers: list[int] = []
    for event in events:
        if "beams" in event:
            for beam in event["beams"]:
                numbers += -1 - beam["parent"], beam["token_id"]
        else:
            numbers += event["choice"], CHOICE_FINISHED if "finish_reason" in event else event["token_id"]
    return pack_token_ids(numbers)


class LoggedPrefix:
    """With other bits a rerun can choose other tokens, and what follows those does not continue the log."""

    def __init__(self, num_events: int, checksum: int) -> None:
        self._num_events_left = num_events
        self._logged_checksum = checksum
        self._checksum = 0

    def skip(self, events: list[Event], are_last: bool) -> bool:
        """Removes those that are logged already. False if the rerun has turned out to differ."""
        skipped = events[: self._num_events_left]
        del events[: len(skipped)]
        self._num_events_left -= len(skipped)
        self._checksum = zlib.crc32(packed_tokens(skipped), self._checksum)
        if self._num_events_left:
            return not are_last
        return self._checksum == self._logged_checksum
