"""Makes logs of equal requests comparable."""


def without_cached_tokens(events):
    """They depend on what the worker ran before. Changes the last event, which must be `done`."""
    events = list(events)
    del events[-1]["usage"]["prompt_tokens_details"]
    return events
