"""Headers that the gateway and its clients agree on."""

# On every reply. It tells Tokenline's from those of a proxy or of another server, which cannot be resumed.
SERVER_HEADER = "x-tokenline"
# On an error that is in its request's log. With the same Idempotency-Key, every try would get it again.
FAILED_HEADER = "x-tokenline-failed"
