"""`expect`, made from the checks: each one with a `key` is an entry."""

from collections.abc import Iterator
from typing import Annotated, Any, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model

from agentic_test.evals.checks import answer, limits, tools
from agentic_test.evals.checks.answer import Text
from agentic_test.evals.checks.base import Check

MAX_CRITERIA = 10

_KEYED = [
    kind
    for module in (answer, tools, limits)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, Check) and kind.key
]


def one_or_more(item: Any, **limits: Any) -> Any:
    """One value may stand for a list of one."""
    listed = BeforeValidator(
        lambda value: value if isinstance(value, list) else [value],
        json_schema_input_type=item | Annotated[list[item], Field(**limits)],
    )
    return Annotated[list[item], Field(**limits), listed]


def _entry(kind: type[Check]) -> Any:
    name, first = next(iter(kind.model_fields.items()))
    takes_mapping = get_origin(first.annotation) is dict

    def spelled_out(value: Any) -> Any:
        return value if isinstance(value, dict) and not takes_mapping else {name: value}

    short: Any = first.annotation
    entry = Annotated[kind, BeforeValidator(spelled_out, json_schema_input_type=short | kind)]  # type: ignore[valid-type]
    return one_or_more(entry, min_length=0) if kind.repeats else entry


_FIELDS: dict[str, Any] = {
    str(kind.key): (_entry(kind), Field(None, description=kind.__doc__)) for kind in _KEYED
}
_FIELDS["judge"] = (
    one_or_more(Text, max_length=MAX_CRITERIA),
    Field(None, description="The judge confirms each criterion against the whole conversation."),
)
Expect: type[BaseModel] = create_model(
    "Expect", __config__=ConfigDict(extra="forbid", strict=True), **_FIELDS
)


def expected(expect: BaseModel) -> Iterator[Check | str]:
    """The checks, and the judge's criteria as texts."""
    for _, value in expect:
        if value is not None:
            yield from value if isinstance(value, list) else [value]
