"""The label of a test in a file that several name, and whether a label's test still exists.

A label is three hashes: of the module's path from the file's folder, of the outermost class, and of
the test's name. They are hashes because a parameter may be a secret.
"""

from pathlib import Path

import pytest

from agentic_test.files import digest_of, relative
from agentic_test.pytest_plugin.collection import Collection, derived_path


def _start_for_module(module: Path, folder: Path) -> str:
    return digest_of(*relative(module, folder).split("/"))[:5]


def _start_for_class(node: pytest.Item | pytest.Class, folder: Path) -> str:
    classes = [one.name for one in node.listchain() if isinstance(one, pytest.Class)]
    return _start_for_module(node.path, folder) + digest_of(*classes[:1])[:3]


def label_of(item: pytest.Item, folder: Path) -> str:
    """A test's label in the files of a folder."""
    return _start_for_class(item, folder) + digest_of(derived_path(item).name)[:10]


class KnownLabels:
    """What a run can tell of the labels in the files of a folder."""

    def __init__(self, collection: Collection, folder: Path) -> None:
        self._seen = {label_of(item, folder) for item in collection.tests}
        self._unread = (
            *(_start_for_module(module, folder) for module in collection.left_out),
            *(_start_for_class(node, folder) for node in collection.unread_classes),
        )

    def is_gone(self, label: str) -> bool:
        """Whether pytest has not seen its test, and has looked wherever that could be."""
        return label not in self._seen and not label.startswith(self._unread)
