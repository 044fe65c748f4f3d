"""What a process imports for its first cassette."""

import importlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.environment import OFFLINE
from support.loopback import Loopback

from agentic_test.dialects import built_in
from agentic_test.dialects.routing import DIALECTS

SCRIPT = """
import sys
import httpx2
from agentic_test import use_cassette

with use_cassette("a.json", mode=sys.argv[1]):
    body = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}
    httpx2.post(sys.argv[2] + "/v1/chat/completions", json=body).raise_for_status()
print(*sys.modules)
"""
# For each folder: the modules that a replay may import, or None for any.
MAY_IMPORT = {
    "api": "cassette",
    "cassette": """call_log effects guard interactions lookup options ordering ownership recorder
        saving stored_verdicts supervision traffic transaction verdicts ways wording""",
    "cassette.matching": "index keys",
    "cassette.storage": """cassette_file damage event_lines file_format file_schema migrate
        references""",
    "dialects": """base built_in conversation failures handler json_access placeholders provider
        providers routing rules sockets spelling writing""",
    "dialects.openai": "provider chat",
    **{
        f"dialects.{name}": "provider"
        for name in ("anthropic", "bedrock", "cohere", "google", "ollama")
    },
    "project": "mode_names modes run run_stats settings",
    "redaction": "lazy",
    "trace": "observed plain tool_calls",
    "wire": None,
    "wire.adapters": None,
}
NOT_NEEDED = {"deepdiff", "filelock", "genai_prices", "pydantic", "pydantic_core", "tomllib"}


def is_allowed(module):
    folder, _, name = module.rpartition(".")
    if module in MAY_IMPORT or (not folder and not is_folder(module)):
        return True
    if folder not in MAY_IMPORT or is_folder(module):
        return False
    return MAY_IMPORT[folder] is None or name in MAY_IMPORT[folder].split()


def is_folder(module):
    return hasattr(importlib.import_module(f"agentic_test.{module}"), "__path__")


@pytest.mark.slow
def test_a_replay_that_matches_byte_for_byte_imports_only_what_it_needs(tmp_path):
    def imported(mode):
        command = [sys.executable, "-c", SCRIPT, mode, server.url]
        output = subprocess.check_output(command, cwd=tmp_path, env=os.environ | OFFLINE, text=True)
        return set(output.split())

    def unexpected(modules):
        ours = (name.partition(".")[2] for name in modules if name.startswith("agentic_test."))
        return {name for name in ours if not is_allowed(name)} | (modules & NOT_NEEDED)

    with Loopback(lambda _: "Hello") as server:
        assert "redaction.redactor" in unexpected(imported("record"))
    assert unexpected(imported("replay")) == set()


def test_each_built_in_dialect_is_listed_under_its_own_name():
    for some in (built_in.BUILT_IN_DIALECTS, built_in.BY_BODY_DIALECTS, built_in.SOCKET_DIALECTS):
        assert tuple(dialect.name for dialect in some) == some.names
    assert [dialect.name for dialect in DIALECTS.values()] == list(DIALECTS)
    assert DIALECTS.get("unknown") is None


def test_threads_that_load_a_dialect_at_once_get_the_same_one():
    some = built_in.DialectList(*built_in.BUILT_IN_DIALECTS.names)
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(tuple, [some] * 8))) == 1
