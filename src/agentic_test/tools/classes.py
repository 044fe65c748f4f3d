"""Name a class in a file, and find it again among those that are imported.

A file must never make us import anything.
"""

import sys
from collections.abc import Iterator


def name_of(kind: type) -> str:
    """The name under which a class is stored."""
    return f"{kind.__module__}:{kind.__qualname__}"


def _subclasses(base: type) -> Iterator[type]:
    seen, pending = set[int](), [base]
    while pending:
        subclasses: list[type] = type.__subclasses__(pending.pop())
        for kind in subclasses:
            if id(kind) not in seen:
                seen.add(id(kind))
                pending.append(kind)
                yield kind


def find_class(name: str, base: type = object) -> type | None:
    """The imported subclass of `base` with this name, or None."""
    module, _, qualified_name = name.partition(":")
    found: object = sys.modules.get(module)
    for part in qualified_name.split("."):
        # A module's __getattr__ could import something.
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and issubclass(found, base):
        return found
    # It is defined in a function, or is a generic model. The newest counts if there are several.
    named = [
        k for k in _subclasses(base) if k.__qualname__ == qualified_name and name_of(k) == name
    ]
    return named[-1] if named else None


def is_of_a_library(module_name: str) -> bool:
    """Whether an imported module is part of Python or of an installed package."""
    file = str(getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__"))
    return "site-packages" in file or module_name.partition(".")[0] in sys.stdlib_module_names
