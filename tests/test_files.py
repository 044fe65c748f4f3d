"""Kills, a disk that takes no more, a read-only folder, and files past the limits."""

import base64
import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.calls import python, warm_python
from support.command import ROOT, command, echo_project, short, write

from agentic_test.reports.store import Store

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="it uses fork and resource limits"),
]

RECORD = """
import os, sys, httpx, agentic_test
with agentic_test.use_cassette("cassettes/a.json", mode="record"):
    url = os.environ["OPENAI_BASE_URL"] + "/responses"
    httpx.post(url, json={"model": "m", "input": sys.argv[1]})
"""
COMMAND = "import runpy; runpy.run_module('agentic_test', run_name='__main__')"


def after_kills(what):
    done = python(ROOT / "tests" / "support" / "killing.py", what)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_a_cassette_is_whole_after_each_of_a_hundred_kills():
    found = after_kills("cassette")
    assert len(found) == 100
    assert set(map(tuple, found)) == {("a", 500_000), ("b", 500_000)}


def test_a_run_and_its_reports_are_whole_after_each_of_a_hundred_kills():
    echo_project([short("a", repeats=5)], "def reply(message): return 'yes ' * 5000")
    found = after_kills("run")
    assert len(found) == 100
    runs = [run for runs in found for run in runs]
    assert {state for state, _ in runs} == {"passed", "interrupted"}
    assert all(trials == 5 for state, trials in runs if state == "passed")


def limited(resource, size, code, *arguments):
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_{resource}, ({size}, {size}))"
    return warm_python("-c", f"{limit}\n{code}", *arguments)


def without_write_access(folder, code, *arguments):
    # Permissions bind root only once it has given up the right to override them.
    prefix = ["setpriv", "--bounding-set", "-dac_override"] if os.geteuid() == 0 else []
    if prefix and (not shutil.which("setpriv") or subprocess.run([*prefix, "true"]).returncode):
        pytest.skip("root can write anywhere, and setpriv cannot change that here")
    Path(folder).chmod(0o555)
    try:
        program = [*prefix, sys.executable, "-c", code, *arguments]
        return subprocess.run(program, capture_output=True, text=True)
    finally:
        Path(folder).chmod(0o755)


@pytest.mark.parametrize(
    ("hindered", "cause"),
    [
        (lambda *arguments: limited("FSIZE", 2**13, *arguments), "File too large"),
        (lambda *arguments: without_write_access("cassettes", *arguments), "Permission denied"),
    ],
    ids=["no room", "read-only"],
)
def test_a_cassette_that_cannot_be_saved_is_named_and_stays_as_it_was(hindered, cause, server):
    assert warm_python("-c", RECORD, "old").returncode == 0
    before = Path("cassettes/a.json").read_bytes()
    done = hindered(RECORD, "new " * 9000)
    assert f"CassetteError: Cannot save the cassette cassettes/a.json: {cause}." in done.stderr
    assert [file.read_bytes() for file in Path("cassettes").iterdir()] == [before]


@pytest.mark.parametrize(
    ("hindered", "message", "kept"),
    [
        (
            lambda *arguments: limited("FSIZE", 2**16, *arguments),
            "run.jsonl: File too large",
            ["interrupted"],
        ),
        (
            lambda *arguments: without_write_access(".agentic-test/runs", *arguments),
            ": Permission denied",
            [],
        ),
    ],
    ids=["no room", "read-only"],
)
def test_a_run_that_cannot_be_saved_fails_and_leaves_the_earlier_ones(hindered, message, kept):
    echo_project([short("a", repeats=5)], "def reply(message): return 'yes ' * 5000")
    assert command("run", "--json", "report.json").returncode == 0
    before = Path("report.json").read_bytes()
    done = hindered(COMMAND, "run", "--json", "report.json")
    assert (done.returncode, done.stderr[:19]) == (2, ".agentic-test/runs/")
    assert message in done.stderr and len(done.stderr.splitlines()) == 1
    assert Path("report.json").read_bytes() == before
    store = Store(Path.cwd())
    assert [store.load(id).state for id in store.ids()] == ["passed", *kept]


def aliases(levels):
    lines = ["a0: &a0 [x, x, x, x, x, x, x, x, x, x]"]
    lines += [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]" for n in range(1, levels)]
    return "\n".join(lines) + "\n"


def doubling_references(item):
    def exchange(items):
        request = {"dialect": "provider", "method": "POST", "url": "/", "json": {"m": items}}
        return {"request": request, "response": {"status": 200, "headers": {}}}

    runs = [{"$items": "-1/request/json/m", "from": 0, "to": 2**n} for n in range(60)]
    exchanges = [exchange([item]), *(exchange([run, run]) for run in runs)]
    return json.dumps({"format": "agentic-test cassette", "version": 1, "exchanges": exchanges})


def by_vcrpy(answer, headers="{}", times=1):
    request = '{method: POST, uri: "http://127.0.0.1/v1/responses", headers: {}, body: ""}'
    response = f"{{status: {{code: 200}}, headers: {headers}, body: {{string: {answer}}}}}"
    return (
        "version: 1\ninteractions:\n" + f"- {{request: {request}, response: {response}}}\n" * times
    )


def zipped():
    packed = base64.b64encode(gzip.compress(b" " * 10**7)).decode()
    return by_vcrpy(f"!!binary {packed}", "{content-encoding: [gzip]}", 300)


PAST_A_LIMIT = {
    "evals/aliases.yaml": (aliases(12), "500,000 values"),
    "evals/deep.yaml": ("[" * 10**6, "64 levels"),
    "evals/dashes.yaml": ("- " * 10**5, "64 levels"),
    "evals/deep.json": ('{"a": ' * 10**5, "64 levels"),
    "evals/huge.yaml": (None, "4 MB"),
    "deep.json": ("[" * 10**7, "nested too deeply"),
    "items.json": (doubling_references({}), "references make"),
    "text.json": (doubling_references({"a": "x" * 10**6}), "references make"),
    "huge.json": (None, "256 MB"),
    "aliases.yaml": (aliases(12) + by_vcrpy("*a11"), "500,000 values"),
    "endless.yaml": (by_vcrpy("&a [*a]"), "lead nowhere"),
    "zipped.yaml": (zipped(), "unpack to over 256 MB"),
    "deep.yaml": ("- " * 10**6, "200 levels"),
    "huge.jsonl": (None, "1024 MB"),
    "rows/huge.csv": (None, "64 MB"),
    "rows/many.csv": ("text,label\n" + "a,pass\n" * 5_000_000, "100,000 rows"),
    "rows/many.jsonl": ('{"text": "a"}\n' * 2_000_000, "100,000 rows"),
    "rows/deep.json": ("[" * 10**7, "64 levels"),
    "traces/huge.json": (None, "256 MB"),
    "traces/deep.json": ("[" * 10**7, "too deeply"),
    "traces/long.json": (json.dumps([{"role": "user", "content": "a"}] * 10**5), "2,000"),
}
READERS = {
    "evals": ["validate"],
    "rows": ["calibrate", "--judge", "bot:reply"],
    "traces": ["score", "--checks", "checks.yaml"],
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused_within_two_gigabytes(name):
    echo_project([short("a")])
    text, message = PAST_A_LIMIT[name]
    write(name, text or "")
    if text is None:
        os.truncate(name, 2**33)
    write("checks.yaml", "max_steps: 1")
    verb = ["runs" if name.endswith(".jsonl") else "cassette", "show"]
    verb = READERS.get(Path(name).parent.name, verb)
    done = limited("AS", 2_048_000_000, COMMAND, *verb, name)
    assert (done.returncode, done.stderr[: len(name)]) == (2, name), done.stderr[-2000:]
    assert message in done.stderr
