"""Headers that the gateway and its clients agree on."""

# On every reply. It tells Tokenline's from those of a proxy or of another server, which cannot be resumed.
SERVER_HEADER = "x-tokenline"
