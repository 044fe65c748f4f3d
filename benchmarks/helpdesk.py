"""A whole pytest process on examples/helpdesk, against the same tests answered from memory."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from timing import ratios, table

from agentic_test.api.reading import read_file
from agentic_test.cassette.interactions import HttpExchange, McpCall

EXAMPLE = Path(__file__).parents[1] / "examples" / "helpdesk"


def answers_of(project):
    """What the cassettes hold, in the form that helpdesk_floor.py hands out."""
    answers = {"chat": {}, "embeddings": {}, "mcp": {}}
    for path in [*project.glob("tests/cassettes/*/*"), project / "cassettes/shared.json"]:
        for one in read_file(path).interactions:
            if isinstance(one, McpCall):
                where = "stdio" if one.request.body.value["server"].endswith(".py") else "http"
                answers["mcp"][f"{where} {one.request.name}"] = one.messages[-1]
            elif isinstance(one, HttpExchange):
                answer = [one.response.headers["content-type"], one.response.data.decode()]
                if texts := one.request.body.fields.get("input"):
                    answers["embeddings"][texts[0]] = answer
                else:
                    answers["chat"].setdefault(path.stem, []).append(answer)
    return answers


def main(folder):
    for name in ("floor", "ours"):
        shutil.copytree(EXAMPLE, folder / name, ignore=shutil.ignore_patterns(".*", "evals*"))
    (folder / "floor/answers.json").write_text(json.dumps(answers_of(folder / "ours")))
    shutil.copy(Path(__file__).with_name("helpdesk_floor.py"), folder / "floor/conftest.py")
    environment = os.environ | {
        "CI": "true",
        "OPENAI_API_KEY": "dummy",
        "OPENAI_BASE_URL": "http://127.0.0.1:9/v1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    environment.pop("PYTHONDONTWRITEBYTECODE", None)

    def process(name, *flags):
        def run():
            command = [sys.executable, "-m", "pytest", "-q", *flags]
            done = subprocess.run(command, cwd=folder / name, env=environment, capture_output=True)
            assert b"5 passed" in done.stdout, done.stdout.decode()

        run()  # It leaves the bytecode.
        return run

    ours = process("ours", "-p", "agentic_test.pytest_plugin")
    floor, times = ratios({"floor": process("floor"), "ours": ours}, 70)
    table("pytest on the helpdesk", ["floor", "ours"], [[f"{floor:.2f} s", f"{times['ours']:.2f}"]])
