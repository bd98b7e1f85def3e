"""Holds back a stream's bytes until they make a whole event, in any dialect that the official SDKs speak."""

# A line that only the last frame of a stream has.
_FINAL_LINES = (
    b"data: [DONE]",
    b'data: {"error":',
    b"event: error",
    b"event: message_stop",
    b"event: response.completed",
    b"event: response.failed",
    b"event: response.incomplete",
)


class EventBuffer:
    """Lasts across connections. An event may be several frames, and is whole once the one with its id is."""

    def __init__(self) -> None:
        self.last_event_id: str | None = None
        self.ended = False
        # Of whole events and keep-alives.
        self.num_signs_of_life = 0
        self._last_number = 0
        self.start_connection()

    def start_connection(self) -> None:
        """Drops what is held: the server sends it again."""
        # The data of an error frame with no id. Only that gateway has failed, and the request may go on.
        self.gateway_error: bytes | None = None
        self._unfinished_line = bytearray()
        self._held_lines: list[bytes] = []
        self._start_frame()

    def feed(self, chunk: bytes) -> bytes:
        """Gives the events that are now whole."""
        *lines, rest = chunk.split(b"\n")
        if lines:
            lines[0] = bytes(self._unfinished_line) + lines[0]
            self._unfinished_line.clear()
        self._unfinished_line += rest
        return b"".join([self._read_line(line.removesuffix(b"\r")) for line in lines])

    def _start_frame(self) -> None:
        self._frame_id: str | None = None
        self._frame_data = b""
        self._frame_is_final = False

    def _read_line(self, line: bytes) -> bytes:
        if line.startswith(b":"):
            self.num_signs_of_life += 1
            return b""
        self._held_lines.append(line)
        if not line:
            return self._end_frame()
        if line.startswith(b"id:"):
            self._frame_id = line.removeprefix(b"id:").strip().decode("latin-1")
        elif line.startswith(b"data:"):
            self._frame_data = line
        self._frame_is_final |= line.startswith(_FINAL_LINES)
        return b""

    def _end_frame(self) -> bytes:
        event_id, data, is_final = self._frame_id, self._frame_data, self._frame_is_final
        self._start_frame()
        if event_id is None:
            if is_final:
                self.gateway_error = data.removeprefix(b"data:")
            return b""
        lines, self._held_lines = self._held_lines, []
        number = int(event_id.rpartition(":")[2])
        # A route that ignores Last-Event-ID starts again. If Redis lost its tail, the end has an old number.
        if number <= self._last_number and not is_final:
            return b""
        self._last_number = number
        self.last_event_id = event_id
        self.ended = is_final
        self.num_signs_of_life += 1
        return b"\n".join(lines) + b"\n"
