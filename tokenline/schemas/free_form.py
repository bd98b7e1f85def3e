"""JSON whose form is the client's own, such as a schema. It must fit every format that it will travel in."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, ValidationInfo

from tokenline.schemas.limits import MAX_FREE_FORM_DEPTH, MAX_FREE_FORM_VALUES


@dataclass
class FreeFormBudget:
    """Shared by all of a request's free-form fields, so that many of them cost no more than one."""

    values_left: int = MAX_FREE_FORM_VALUES

    def spend(self, num_values: int) -> None:
        self.values_left -= num_values
        if self.values_left < 0:
            raise ValueError(
                f"A request's schemas, tools and other free-form JSON are over the limit of "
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


JsonValue = Annotated[Any, BeforeValidator(_check_free_form)]
JsonObject = Annotated[dict[str, Any], BeforeValidator(_check_free_form)]
