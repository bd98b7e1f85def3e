"""The task that every framework is given: call a tool, and then answer with a type."""

from pydantic import BaseModel

MODEL = "scripted"
INSTRUCTIONS = "You report the weather."
QUESTION = "What is the weather in Oslo?"


class Report(BaseModel):
    city: str
    celsius: int


def get_weather(city: str) -> str:
    """Tells the weather in a city."""
    return f"Sleet over {city}"
