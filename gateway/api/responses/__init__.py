"""OpenAI's Responses API, all rendered from the event log."""
