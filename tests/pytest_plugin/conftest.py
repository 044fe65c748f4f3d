import textwrap

import pytest
from support.calls import PRELUDE


@pytest.fixture
def suite(pytester, server, monkeypatch):
    """Writes the tests, and returns a function that runs them in a fresh pytest."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyprojecttoml("[tool.pytest.ini_options]")

    def write(source):
        pytester.makepyfile(test_agent=PRELUDE + textwrap.dedent(source))
        return lambda *flags: pytester.runpytest_subprocess("-p", "agentic_test", *flags)

    return write
