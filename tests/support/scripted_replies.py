"""Pieces of replies for a `ScriptedServer` with its default template."""

import json


def tool_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
