"""Write docs/reference/ from the code. A test fails if those pages are out of date.

Signatures are read from the source, because each Python release prints annotations differently.
"""

import ast
import inspect
import json
import re
import textwrap
from pathlib import Path

import click

import agentic_test
import agentic_test.vcr
from agentic_test import masks, responses
from agentic_test.cli import main

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
NOTICE = "<!-- scripts/reference.py writes this page from the code. -->"
# Each heading of the API page, with the packages and the single names that stand under it. A name
# goes by itself if it is listed, and else by the nearest listed package or module that holds it.
SECTIONS = {
    "Cassettes": ("api", "cassette", "project"),
    "Traces": ("trace", "Message", "Reply", "ToolRequest", "ToolResult", "Usage"),
    "Suites and checks": ("evals",),
    "Faults": ("analysis.faults", "branching"),
    "Fakes and mocks": ("fakes", "tools", "Node"),
    "Results": ("evals.results", "reports"),
    "Providers": ("dialects",),
    "Errors": ("errors",),
}
# Users are given these, and never make one.
RECEIVED = {"AgentRun", "Capture", "Cassette", "CassetteBlock", "ModelCall", "NodeWatcher", "Trace"}
# Only other parts of the package call these.
INTERNAL = {"observed_calls", "new_trace", "knows", "mocks_call", "mock_hash", "restore", "respond"}
INTERNAL |= {"of_tool", "hidden_calls", "verdicts_by_turn"}


def table(header, rows):
    cells = [[cell.replace("|", "\\|") for cell in row] for row in rows]
    lines = [header, ["---"] * len(header), *cells]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def definition(value):
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def signature(name, node):
    """A function's name and parameters, on several lines if one would be too long."""
    if any("property" in ast.unparse(one) for one in node.decorator_list):
        return f"{name}: {ast.unparse(node.returns)}".replace("'", "")  # It may be a quoted name.
    parameters = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args))
    text = f"{name}({parameters})"
    if node.returns and node.name != "__init__":
        text += f" -> {ast.unparse(node.returns)}"
    if isinstance(node, ast.AsyncFunctionDef):
        text = f"async {text}"
    return "\n    ".join(textwrap.wrap(text, 92))


def code(text):
    return f"```pyi\n{text}\n```"


def is_internal(method, owner):
    """Whether a method is not for users, like those that a class has because it is a handler."""
    for base in owner.__mro__:
        is_ours = base.__module__.startswith("agentic_test.")
        is_private = (
            base.__module__ != owner.__module__ and base.__name__ not in agentic_test.__all__
        )
        if is_ours and is_private and method in vars(base):
            return True
    return method.startswith("_") or method in INTERNAL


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
        if ast.get_docstring(one) and not is_internal(method, value):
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


def section_of(name, value):
    titles = {place: title for title, places in SECTIONS.items() for place in places}
    steps = value.__module__.split(".")[1:]
    places = [name, *(".".join(steps[:end]) for end in range(len(steps), 0, -1))]
    for place in places:
        if place in titles:
            return titles[place]
    raise LookupError(f"Add the package of {name}, {steps[0]}, to SECTIONS.")


def api():
    yield "# API reference"
    yield "Import these names from `agentic_test`, unless their section names another module."
    public = {name: getattr(agentic_test, name) for name in sorted(agentic_test.__all__)}
    for title in SECTIONS:
        yield f"## {title}"
        for name, value in sorted(public.items(), key=lambda pair: not inspect.isfunction(pair[1])):
            if not inspect.ismodule(value) and section_of(name, value) == title:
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
    names = ", ".join(option.opts)
    if not option.is_flag:
        names += f" {value}"
    notes = [option.help or ""]
    if type(option.default) in (int, float, str) and "default" not in notes[0]:
        notes.append(f"Default: {option.default}.")
    if option.multiple:
        notes.append("You can repeat it.")
    return [f"`{names}`", " ".join(filter(None, notes))]


def command_parts(words, command):
    context = click.Context(command)
    if len(words) > 1:
        yield f"{'#' * len(words)} {' '.join(words[1:])}"
        arguments = [one for one in command.params if isinstance(one, click.Argument)]
        usage = [piece for one in arguments for piece in one.get_usage_pieces(context)]
        if not isinstance(command, click.Group):
            yield f"```text\n{' '.join([*words, '[OPTIONS]', *usage])}\n```"
        yield inspect.cleandoc(command.help).replace("\b\n", "")
        if options := [
            one for one in command.params if isinstance(one, click.Option) and not one.hidden
        ]:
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
    schema = inspect.getmodule(agentic_test.Node)
    tables = {
        "": schema.Settings,
        ".agents.NAME": schema.Agent,
        ".nodes.NAME": schema.Node,
        ".variants.NAME": schema.Variant,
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
