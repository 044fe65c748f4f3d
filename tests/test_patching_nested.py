"""A block inside others checks the patches quickly, and still notices every change."""

import importlib.machinery
import importlib.util
import os
import sys
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest

from agentic_test.patching import AttributePatch, CallPatch, EnvironmentPatch, Patcher


def shout(original):
    return original().upper()


@pytest.fixture
def nested():
    with ExitStack() as stack:
        yield lambda patcher: [stack.enter_context(patcher.held()) for _ in range(3)]


def test_a_patch_that_is_in_place_is_not_applied_again(nested):
    nested(patcher := Patcher(CallPatch(SimpleNamespace(say=lambda: "a"), "say", shout)))
    with mock.patch.object(AttributePatch, "apply") as apply, patcher.held():
        apply.assert_not_called()


def test_a_patch_that_another_library_removed_comes_back(nested):
    owner = SimpleNamespace(say=lambda: "a")
    nested(patcher := Patcher(CallPatch(owner, "say", shout)))
    owner.say = lambda: "b"
    with patcher.held():
        assert owner.say() == "B"


def test_a_variable_that_was_removed_comes_back(nested):
    nested(patcher := Patcher(EnvironmentPatch((("NESTED_KEY", "a"),))))
    del os.environ["NESTED_KEY"]
    with patcher.held():
        assert os.environ["NESTED_KEY"] == "a"


def test_a_module_that_came_without_an_import_is_patched(nested, monkeypatch):
    nested(patcher := Patcher(on_import={"late": lambda late: [CallPatch(late, "say", shout)]}))
    late = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("late", None))
    late.say = lambda: "a"
    monkeypatch.setitem(sys.modules, "late", late)
    with patcher.held():
        assert late.say() == "A"
