"""The keys of `[tool.agentic-test]`."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict

from agentic_test import masks


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _import_path(value: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", value):
        raise ValueError(f'"{value}" is no import path; write it as "package.module:name".')
    return value


def _mask(value: str) -> str:
    try:
        re.compile(value)
    except re.error as error:
        raise ValueError(f'the mask "{value}" is no regular expression: {error}.') from None
    return value


Texts = Annotated[list[str], BeforeValidator(_listed)]
ImportPath = Annotated[str, AfterValidator(_import_path)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class Settings(Table):
    mode: Literal["auto", "replay", "record", "update", "live"] | None = None
    redact: ImportPath | None = None
    mask: Annotated[list[Annotated[str, AfterValidator(_mask)]], BeforeValidator(_listed)] = []
    ignore: Texts = []
    include: Texts = []
    placeholder_env: Texts = []
    block_network: bool = False
    allow_hosts: Texts = []

    @property
    def mask_patterns(self) -> list[str | re.Pattern[str]]:
        """A file cannot import the ready masks, so it gives their names."""
        return [getattr(masks, mask) if mask in masks.__all__ else mask for mask in self.mask]
