"""Calls to Anthropic's routes."""

import anthropic


def anthropic_sdk(server, api_key="unused", **options):
    """It checks every reply against its own types."""
    return anthropic.Anthropic(
        base_url=server.url, api_key=api_key, max_retries=0, _strict_response_validation=True, **options
    )
