"""Write docs/reference/ from the code. A test fails if those pages are out of date.

Signatures are read from the source, because each Python release prints annotations differently.
"""

import ast
import inspect
import json
import textwrap
from pathlib import Path

import click

import agentic_test
import agentic_test.vcr
from agentic_test import masks, responses
from agentic_test.cli import main
from agentic_test.project import schema as settings_schema
from agentic_test.wire.calls import Handler
from agentic_test.wire.tool_dispatch import ToolHandler

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
NOTICE = "<!-- scripts/reference.py writes this page from the code. -->"
# Each heading of the API page, with the starts of the modules whose names stand under it.
SECTIONS = {
    "Cassettes": ("api", "project.mode_names"),
    "Traces": ("trace", "dialects.conversation"),
    "Suites and checks": ("evals.a", "evals.c", "evals.d", "evals.e", "evals.j", "evals.s"),
    "Fakes and mocks": ("fakes", "tools", "project.schema"),
    "Results": ("evals.results", "reports"),
    "Providers": ("dialects",),
    "Errors": ("errors",),
}
# Users are given these, and never make one.
RECEIVED = {"AgentRun", "Capture", "Cassette", "CassetteBlock", "ModelCall", "NodeWatcher", "Trace"}
# Only other parts of the package call these.
INTERNAL = {name for name in (*vars(Handler), *vars(ToolHandler)) if not name.startswith("_")}
INTERNAL |= {"observed_calls", "mock_hash", "restore", "respond", "of_tool"}


def table(header, rows):
    cells = [[cell.replace("|", "\\|") for cell in row] for row in rows]
    lines = [header, ["---"] * len(header), *cells]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def definition(value):
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def signature(name, node):
    """A function's name and parameters, on several lines if one would be too long."""
    parameters = ast.unparse(node.args)
    for receiver in ("self", "cls"):
        parameters = parameters.removeprefix(f"{receiver}, ").removesuffix(receiver)
    returns = f" -> {ast.unparse(node.returns)}" if node.returns and node.name[0] != "_" else ""
    start = "async " * isinstance(node, ast.AsyncFunctionDef)
    if any("property" in ast.unparse(one) for one in node.decorator_list):
        return f"{name}: {ast.unparse(node.returns)}"
    return "\n    ".join(textwrap.wrap(f"{start}{name}({parameters}){returns}", 92))


def code(text):
    return f"```pyi\n{text}\n```"


def class_parts(name, value):
    node = definition(value)
    fields = [
        f"    {ast.unparse(one.target)}: {ast.unparse(one.annotation)}"
        for one in node.body
        if isinstance(one, ast.AnnAssign) and not ast.unparse(one.target).startswith("_")
    ]
    if issubclass(value, agentic_test.CassetteMode):
        fields = [f"    {mode.name} = {mode.value!r}" for mode in value]
    functions = (ast.FunctionDef, ast.AsyncFunctionDef)
    methods = {one.name: one for one in node.body if isinstance(one, functions)}
    bases = [base.__name__ for base in value.__bases__ if base.__name__ in agentic_test.__all__]
    head = name + "".join(f"({base})" for base in bases)
    if "__init__" in methods and not bases and name not in RECEIVED:
        head = signature(name, methods["__init__"])
    yield code("\n".join([f"class {head}", *fields]))
    yield inspect.cleandoc(value.__doc__)
    for method, one in methods.items():
        if not method.startswith("_") and method not in INTERNAL and ast.get_docstring(one):
            yield code(signature(f"{name}.{method}", one))
            yield ast.get_docstring(one)


def entry(name, value):
    yield f"### {name}"
    if inspect.isclass(value):
        yield from class_parts(name, value)
    elif inspect.isfunction(value):
        yield code(signature(name, definition(inspect.unwrap(value))))
        yield inspect.getdoc(value)
    else:
        yield "The result of a tool call that got none. It differs from `None`."


def section_of(value):
    module = value.__module__.removeprefix("agentic_test.")
    return next(title for title, starts in SECTIONS.items() if module.startswith(starts))


def api():
    yield "# API reference"
    yield "Import these names from `agentic_test`, unless their section names another module."
    public = {name: getattr(agentic_test, name) for name in sorted(agentic_test.__all__)}
    named = [(name, value) for name, value in public.items() if not inspect.ismodule(value)]
    for title in SECTIONS:
        yield f"## {title}"
        for name, value in sorted(named, key=lambda pair: not inspect.isfunction(pair[1])):
            if section_of(value) == title:
                yield from entry(name, value)
    yield from ("## agentic_test.masks", inspect.getdoc(masks))
    yield ", ".join(f"`{name}`" for name in masks.__all__)
    for module in (agentic_test.vcr, responses):
        yield from (f"## {module.__name__}", inspect.getdoc(module))
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value) or inspect.isfunction(value):
                yield from entry(name, value)


def option_row(option):
    value = option.metavar or option.type.name.upper().removesuffix(" RANGE")
    if isinstance(option.type, click.Choice):
        value = "|".join(option.type.choices)
    names = ", ".join(option.opts) + ("" if option.is_flag else f" {value}")
    notes = [option.help or ""]
    if type(option.default) in (int, float, str) and "default" not in notes[0]:
        notes.append(f"Default: {option.default}.")
    notes += ["You can repeat it."] * option.multiple
    return [f"`{names}`", " ".join(filter(None, notes))]


def is_shown(parameter):
    return isinstance(parameter, click.Option) and not parameter.hidden


def command_parts(words, command):
    context = click.Context(command)
    if len(words) > 1:
        yield f"{'#' * len(words)} {' '.join(words[1:])}"
        arguments = [one for one in command.params if isinstance(one, click.Argument)]
        usage = [piece for one in arguments for piece in one.get_usage_pieces(context)]
        if not isinstance(command, click.Group):
            yield f"```text\n{' '.join([*words, '[OPTIONS]', *usage])}\n```"
        yield inspect.cleandoc(command.help).replace("\b\n", "")
        if options := [one for one in command.params if is_shown(one)]:
            yield table(["Option", "Meaning"], map(option_row, options))
    if isinstance(command, click.Group):
        for name in sorted(command.list_commands(context)):
            yield from command_parts([*words, name], command.get_command(context, name))


def commands():
    yield "# Command reference"
    yield "`agentic-test COMMAND --help` prints the same. [Running evals](../running.md) has more."
    yield from command_parts(["agentic-test"], main)


def default_of(field):
    if field.is_required():
        return "required"
    return "" if field.default in (None, [], {}) else f"`{json.dumps(field.default)}`"


def settings():
    yield "# Settings reference"
    yield (
        "Settings come from the nearest `pyproject.toml`, and paths are relative to its folder. An "
        "argument in code replaces the setting of the same name. `agentic-test schema settings` "
        "prints their types as a JSON Schema."
    )
    tables = {
        "": settings_schema.Settings,
        ".agents.NAME": settings_schema.Agent,
        ".nodes.NAME": settings_schema.Node,
        ".variants.NAME": settings_schema.Variant,
    }
    for suffix, model in tables.items():
        yield f"## tool.agentic-test{suffix}"
        fields = model.model_fields.items()
        rows = [[f"`{name}`", default_of(field), field.description] for name, field in fields]
        yield table(["Key", "Default", "Meaning"], rows)


def pages():
    """The text of each page, by its file name."""
    parts = {"api.md": api(), "command.md": commands(), "settings.md": settings()}
    return {name: "\n\n".join([NOTICE, *page]) + "\n" for name, page in parts.items()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, text in pages().items():
        (FOLDER / name).write_text(text, "utf-8", newline="\n")
