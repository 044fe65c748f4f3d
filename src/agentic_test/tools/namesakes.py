"""Keep two tools of one name apart.

A recording holds the `source` of its tool. That counts in matching only for the second tool with a
name, so moving a function changes nothing.
"""

import sys
from collections.abc import Collection
from itertools import islice
from types import FunctionType

from agentic_test.cassette.interactions import ToolRun
from agentic_test.project.code import code_in
from agentic_test.tools.copies import are_copies
from agentic_test.tools.targets import find_imported, functions_in

DEFINED_IN = "(defined in)"


def source_of(function: FunctionType) -> str:
    """Where a function is defined, as "module:name"."""
    return f"{function.__module__}:{function.__code__.co_qualname}"


def _is_another_tool(source: str, function: FunctionType) -> bool:
    """Whether a recording's source still exists, and is not this function."""
    outermost, is_nested, _ = source.partition(".<locals>")
    functions = functions_in(find_imported(outermost))
    if not is_nested:
        return bool(functions) and not any(are_copies(f, function) for f in functions)
    module, _, name = source.partition(":")
    is_same_file = getattr(sys.modules.get(module), "__file__", "") == function.__code__.co_filename
    if is_same_file and name == function.__code__.co_qualname:
        return False
    nested = (code for outer in functions for code in islice(code_in(outer.__code__), 1, None))
    return any(code.co_qualname == name for code in nested)


class Namesakes:
    """Knows which tool has the plain name in one cassette."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[str, FunctionType]] = {}

    def is_second(
        self, name: str, source: str, function: FunctionType, recordings: Collection[ToolRun]
    ) -> bool:
        """Whether the name belongs to another tool. `recordings` are those with that name."""
        for run in recordings:
            if run.source == source:
                return DEFINED_IN in run.request.body.fields
        plain = {run.source for run in recordings if DEFINED_IN not in run.request.body.fields}
        if any(_is_another_tool(other, function) for other in plain - {""}):
            return True
        first_source, first = self._first.setdefault(name, (source, function))
        return first_source != source and not are_copies(first, function)
