"""JSON whose form is the client's own, such as a schema. It must fit every format that it will travel in."""

import json
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, ValidationInfo

from tokenline.schemas.limits import MAX_FREE_FORM_DEPTH, MAX_FREE_FORM_VALUES

_BITS_PER_VALUE = 64


@dataclass
class FreeFormBudget:
    """Shared by all of a request's free-form fields, so that many of them cost no more than one."""

    values_left: int = MAX_FREE_FORM_VALUES

    def spend(self, num_values: int) -> None:
        self.values_left -= num_values
        if self.values_left < 0:
            raise ValueError(
                f"A request's schemas, tools, calls and other free-form JSON are over the limit of "
                f"{MAX_FREE_FORM_VALUES} values in all"
            )


def _check_free_form(value: Any, info: ValidationInfo) -> Any:
    budget: FreeFormBudget = info.context or FreeFormBudget()
    level = [value]
    for _ in range(MAX_FREE_FORM_DEPTH + 1):
        level = _children(level, budget)
        if not level:
            return value
    raise ValueError(f"Input is nested more than {MAX_FREE_FORM_DEPTH} deep")


def _children(level: list[Any], budget: FreeFormBudget) -> list[Any]:
    """Checks the values at one depth, and gives those at the next."""
    children: list[Any] = []
    for value in level:
        kind = type(value)
        if kind is dict or kind is list:
            budget.spend(len(value))
            children += value.values() if kind is dict else value
        elif (kind is int or kind is float) and not -(2**63) <= value < 2**63:
            raise ValueError("A number is out of range")
    return children


def arguments_text(arguments: dict[str, Any], info: ValidationInfo) -> str:
    """A call's arguments, spaced as models write them. As text they may have any depth and any number."""
    budget: FreeFormBudget = info.context or FreeFormBudget()
    containers: list[Any] = [arguments]
    while containers:
        container = containers.pop()
        budget.spend(len(container))
        for value in container.values() if type(container) is dict else container:
            if type(value) is dict or type(value) is list:
                containers.append(value)
            elif type(value) is int:
                # Writing out a long number takes as long as many values.
                budget.spend(value.bit_length() // _BITS_PER_VALUE)
    return json.dumps(arguments, ensure_ascii=False)


JsonValue = Annotated[Any, BeforeValidator(_check_free_form)]
JsonObject = Annotated[dict[str, Any], BeforeValidator(_check_free_form)]
