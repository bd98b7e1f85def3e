"""What stages exchange: the request, its events, the messages and their encoding."""
