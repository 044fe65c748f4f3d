"""Every type that a user receives or must return can be imported from a public place."""

import ast
import inspect
import typing
from pathlib import Path

import agentic_test
from agentic_test import responses

PUBLIC = {name: getattr(agentic_test, name) for name in agentic_test.__all__}
PUBLIC |= {name: getattr(responses, name) for name in responses.__all__}
# These members are public only because another part of the package uses them.
INTERNAL = {"Capture", "NodeWatcher", "FakeChatModel.handle", "FakeReply.respond", "EvalCase"}
INTERNAL |= {"Trace.hidden_calls", "Trial.verdicts_by_turn"}


def classes_in(annotation):
    for part in annotation if isinstance(annotation, list) else typing.get_args(annotation):
        yield from classes_in(part)
    if isinstance(annotation, type) and annotation.__module__.startswith("agentic_test"):
        yield annotation


def received_types(name, value):
    if inspect.isfunction(value):
        yield name, typing.get_type_hints(value).get("return")
    elif isinstance(value, type) and name not in INTERNAL:
        members = {n: getattr(m, "fget", m) for n, m in vars(value).items() if n[0] != "_"}
        for member, function in members.items():
            if f"{name}.{member}" not in INTERNAL and inspect.isfunction(function):
                yield from received_types(f"{name}.{member}", function)
        for field, annotation in inspect.get_annotations(value, eval_str=True).items():
            if field[0] != "_":
                yield f"{name}.{field}", annotation


def test_what_a_public_function_returns_or_a_public_class_holds_is_public():
    found = [
        (place, kind)
        for name, value in PUBLIC.items()
        for place, annotation in received_types(name, value)
        for kind in classes_in(annotation)
    ]
    assert ("CaseResult.attempts", agentic_test.Trial) in found
    assert [(place, kind) for place, kind in found if PUBLIC.get(kind.__name__) is not kind] == []


def test_type_checkers_see_every_public_name():  # A stub exports only what it imports "as" itself.
    stub = ast.parse(Path(agentic_test.__file__).with_suffix(".pyi").read_bytes())
    exported = [one.name for line in stub.body for one in line.names if one.asname == one.name]
    assert sorted(exported) == agentic_test.__all__
