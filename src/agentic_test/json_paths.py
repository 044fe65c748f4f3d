"""JSONPaths as people write them. Import this module on demand: its library is slow to load.

We do not use python-jsonpath, because mistralai installs another package under the same name.
"""

import re

from jsonpath_rfc9535 import JSONPathEnvironment, JSONPathError, JSONPathQuery

_ENVIRONMENT = JSONPathEnvironment()
# What stands in quotes or brackets, or else a name after one or two dots.
_PART = re.compile(r"""\[(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[^\]"'])*\]|(\.?)\.([\w-]+)""")


def _in_brackets(part: re.Match[str]) -> str:
    if part[2] is None:
        return part[0]
    return f'{part[1] * 2}["{part[2]}"]'


def compile_path(path: str) -> JSONPathQuery:
    """A path of RFC 9535, in which `$.` is optional and a name may have `-`. Raises ValueError."""
    path = path.strip()
    if not path.startswith(("$", ".", "[")):
        path = f".{path}"
    try:
        return _ENVIRONMENT.compile("$" + _PART.sub(_in_brackets, path.removeprefix("$")))
    except JSONPathError as error:
        raise ValueError(error.args[0]) from None
