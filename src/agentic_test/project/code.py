"""Hash a function's code, so that comments, docstrings, layout and Python's version do not count.

The hashes are stored in cassettes, so a change to `_words` makes users' recordings stale.
"""

import ast
import hashlib
import inspect
import io
import linecache
import os
import re
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache, partial
from importlib.util import decode_source
from itertools import pairwise
from types import CodeType
from typing import Any

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
LAMBDA = "<lambda>"
# These hold spelling: a string's prefix, a comment, brackets, and the text inside a t-string.
_SPELLING = ("kind", "type_comment", "simple", "str", "ctx")
# It matches comments and strings too, so that a `def` inside one is passed over.
_DEFINITION_OR_TEXT = re.compile(
    r"\n(@|def |async def |class )|#[^\n]*"
    + "".join(
        rf"|{q * 3}(?:[^{q}\\]++|\\.|{q}(?!{q}{q}))*+{q * 3}|{q}(?:[^{q}\\\n]++|\\.)*+{q}"
        for q in "'\""
    ),
    re.DOTALL,
)
_STARTED = time.time()
_parsing = threading.Lock()
# A test of a tool that reads files may mock `open`.
_open = io.FileIO


def _does_nothing(node: object) -> bool:
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    return isinstance(node, ast.Pass)


def _plain(node: object) -> object:
    """One form for the nodes that formatters, or versions of Python, write in several."""
    if isinstance(node, ast.Delete) and isinstance(node.targets[0], ast.Tuple):
        return ast.Delete([*node.targets[0].elts, *node.targets[1:]])
    if not isinstance(node, ast.JoinedStr):
        return node
    parts: list[ast.expr] = []
    text = ""
    for part in node.values:
        if isinstance(part, ast.Constant):
            text += str(part.value)
        else:
            parts += ast.Constant(text), part
            text = ""
    if parts:
        return ast.JoinedStr([*parts, ast.Constant(text)])
    return ast.Constant(text)


def _words(function: _Function) -> Iterator[str]:
    """The function without its name. `ast.dump` would differ between versions of Python."""
    waiting: list[object] = [function]
    while waiting:  # A long chain of `elif` or `+` is too deep for recursion.
        node = _plain(waiting.pop())
        if isinstance(node, ast.Constant) and isinstance(node.value, int):
            yield f"{type(node.value).__name__} {node.value:x}"
        elif isinstance(node, ast.Constant):
            yield f"Constant {node.value!a}"
        elif isinstance(node, ast.AST):
            fields = {}
            for name, value in sorted(ast.iter_fields(node)):
                if isinstance(value, list):
                    value = [item for item in value if not _does_nothing(item)]
                if name in _SPELLING or (node is function and name == "name"):
                    continue
                # A field that a newer Python adds is empty in code that an older one can run.
                if value or value is False:
                    fields[name] = value
            yield f"{type(node).__name__}({' '.join(fields)})"
            waiting += fields.values()
        elif isinstance(node, list):
            yield f"[{len(node)}]"
            waiting += node
        else:
            yield ascii(node)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


class Definition:
    """One `def` or `lambda`. Its `name` has those of the classes and functions around it."""

    def __init__(self, name: str, node: _Function, lines_above: int) -> None:
        self.name, self._node = name, node
        starts = (one.lineno for one in (node, *getattr(node, "decorator_list", ())))
        self.first_line = lines_above + min(starts)

    @cached_property
    def hash(self) -> str:
        """The hash of its decorators, its parameters and its body."""
        return _digest("\n".join(_words(self._node)))

    @cached_property
    def reads(self) -> list[tuple[str, str]]:
        """Each name from outside that its body reads, and `self`, with its attribute or ""."""
        body = self._node.body if isinstance(self._node.body, list) else [self._node.body]
        reads, bound = set[tuple[str, str]](), set[object]()
        for node in (inner for part in (self._node.args, *body) for inner in ast.walk(part)):
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                reads.add((node.value.id, node.attr))
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                reads.add((node.id, ""))
            elif not isinstance(node, ast.keyword):
                bound.update(getattr(node, field, "") for field in ("id", "arg", "name", "asname"))
        bound -= {"self", "cls"}
        return sorted(pair for pair in reads if pair[0] not in bound)


def _definitions(tree: ast.AST | None, lines_above: int, *, lambdas: bool) -> Iterator[Definition]:
    waiting = [("", tree or ast.Pass())]
    while waiting:
        prefix, node = waiting.pop()
        if isinstance(node, _Function | ast.ClassDef):
            name = prefix + getattr(node, "name", LAMBDA)
            prefix = f"{name}."
            if not isinstance(node, ast.ClassDef):
                yield Definition(name, node, lines_above)
        for child in ast.iter_child_nodes(node):
            if lambdas or not isinstance(child, ast.expr):
                waiting.append((prefix, child))


def last_name(name: str) -> str:
    """A function's name without its file, and without the classes and functions around it."""
    return name.rpartition(":")[2].rpartition(".")[2]


@lru_cache(maxsize=2048)
def _parse(source: bytes | str) -> ast.AST | None:
    # Python has already warned of a bad escape, when it imported the file.
    with _parsing, warnings.catch_warnings(action="ignore"):
        try:
            return ast.parse(source)
        except (SyntaxError, ValueError):
            return None


@lru_cache(maxsize=512)
def _parts(source: bytes) -> list[tuple[int, str]]:
    """A file cut before each top-level definition, with the number of lines above each part."""
    try:
        text = "\n" + decode_source(source)
    except (SyntaxError, ValueError):
        return []
    cuts, is_decorated = [0], False
    for found in _DEFINITION_OR_TEXT.finditer(text):
        if found[1]:
            if not is_decorated:
                cuts.append(found.start())
            is_decorated = found[1] == "@"
    parts, above = [], 0
    for start, end in pairwise([*cuts, len(text)]):
        parts.append((above, text[start + 1 : end + 1]))
        above += text.count("\n", start, end)
    return parts


@lru_cache(maxsize=4096)
def _named(source: bytes, name: str) -> list[Definition]:
    """It parses only the parts that may define the function, because every replay waits for it."""
    mention = re.compile(rf"def[\s\\]+{re.escape(name)}\b")
    if name == LAMBDA:
        mention = re.compile("lambda")
    trees = [(above, _parse(part)) for above, part in _parts(source) if mention.search(part)]
    if not all(tree for _, tree in trees):  # A cut was in the wrong place.
        trees = [(0, _parse(source))]
    found = (_definitions(tree, above, lambdas=name == LAMBDA) for above, tree in trees)
    return [one for some in found for one in some if last_name(one.name) == name]


def _read(file: str) -> bytes:
    try:
        with _open(file) as opened:
            return opened.read()
    except (OSError, ValueError):
        return b""


def parses(file: str) -> bool:
    """Whether a file is valid Python."""
    return _parse(_read(file)) is not None


def all_definitions_in(file: str) -> list[Definition]:
    """Each `def` in a file."""
    return list(_definitions(_parse(_read(file)), 0, lambdas=False))


def definitions_in(file: str, name: str) -> list[Definition]:
    """The functions with this last name in a file as it is now, if it can be parsed."""
    source = _read(file)
    if name.isascii() and name.strip("<>").encode() not in source:
        return []
    return _named(source, name)


def definitions_of(code: CodeType) -> list[Definition]:
    """The source of some code. There are several if its line does not tell them apart."""
    named = definitions_in(code.co_filename, code.co_name)
    if on_its_line := [one for one in named if one.first_line == code.co_firstlineno]:
        return on_its_line
    return [one for one in named if one.name == code.co_qualname.replace("<locals>.", "")]


def _compiled(value: object) -> object:
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_compiled(one) for one in value.co_consts]
    if isinstance(value, frozenset):
        return sorted(map(ascii, value))
    return value


def code_in(code: CodeType) -> Iterator[CodeType]:
    """A code object, followed by all those inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_in(constant)


@lru_cache(maxsize=16)
def _compile(source: bytes, file: str) -> list[CodeType]:
    with _parsing, warnings.catch_warnings(action="ignore"):
        return list(code_in(compile(source, file, "exec", dont_inherit=True)))


def code_in_file(file: str) -> list[CodeType]:
    """All the code that a file holds now. Raises OSError, SyntaxError or ValueError."""
    return _compile(_read(file), file)


def was_edited_after_import(code: CodeType) -> bool:
    """Whether the file now holds other code than that which ran."""
    # Import hooks rewrite code, as pytest does with `assert`. So compare only after an edit.
    try:
        if os.stat(code.co_filename).st_mtime < _STARTED or "@pytest_ar" in code.co_names:
            return False
        now = code_in_file(code.co_filename)
    except (OSError, SyntaxError, ValueError):
        return True
    named = (other for other in now if other.co_qualname == code.co_qualname)
    return not _is_stand_in(code) and _compiled(code) not in map(_compiled, named)


def _is_stand_in(code: CodeType) -> bool:
    """Whether it replaces the code of a function that we took over: no compiler made this."""
    return any(type(one).__module__.startswith("agentic_test.") for one in code.co_consts)


def code_hash(function: Callable[..., Any]) -> str:
    """The fingerprint of one function, without those that it calls.

    It may be decorated, a method, a `partial` or a callable object. A function with no source is
    known by its bytecode, which differs between versions of Python, and a built-in by its name.
    """
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return code_hash(function.func)
    code = getattr(function, "__code__", None)
    code = code or getattr(inspect.unwrap(type(function).__call__), "__code__", None)
    if not isinstance(code, CodeType):
        return _digest(getattr(function, "__qualname__", type(function).__qualname__))
    found = definitions_of(code)
    if not found:  # A notebook keeps its cells in linecache.
        named = _named("".join(linecache.getlines(code.co_filename)).encode(), code.co_name)
        found = [one for one in named if one.first_line == code.co_firstlineno]
    if len(found) == 1:
        return found[0].hash
    return _digest(ascii(sorted(one.hash for one in found) or _compiled(code)))
