"""What we do differently on Windows, with its behaviour played on any system."""

import os
import sys
from pathlib import Path

import pytest

from agentic_test import files
from agentic_test.cassette.wording import record_command
from agentic_test.project.modes import ResolvedMode


@pytest.mark.parametrize(("refusals", "text"), [(2, "new"), (3, "old")])
def test_a_file_that_another_process_reads_is_replaced_once_it_is_free(refusals, text, monkeypatch):
    left, replace, path = [PermissionError()] * refusals, os.replace, Path("a.json")

    def refusing(*paths):
        if left:
            raise left.pop()
        replace(*paths)

    path.write_text("old")
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        windows.setattr(os, "replace", refusing)
        windows.setattr(files, "_PAUSES_ON_WINDOWS", (0, 0))
        if text == "new":
            files.save_text(path, "new")
        else:
            with pytest.raises(PermissionError):
                files.save_text(path, "new")
    assert [file.read_text() for file in Path().iterdir()] == [text]


def test_the_command_that_records_again_sets_no_variable(monkeypatch):
    monkeypatch.setenv("PYTEST_CURRENT_TEST", "test_a.py::test_a (call)")
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        command = record_command(ResolvedMode("auto", "default", may_spend=True))
    assert command == "pytest --cassette-mode=record test_a.py::test_a"
