"""The step summary fits GitHub's limit, and the JUnit file fits Jenkins' schema."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

from hypothesis import given, settings
from hypothesis import strategies as st
from support.command import command, echo_project, short, write

from agentic_test.pages.document import Bullets, Heading, Table, to_markdown
from agentic_test.reports.fitting import fitted

MIB = 2**20


def score(replies, *flags):
    logs = (
        [{"role": "user", "content": "?"}, {"role": "assistant", "content": r}] for r in replies
    )
    write("log.jsonl", "\n".join(map(json.dumps, logs)))
    write("checks.yaml", "contains: 発送")
    arguments = ["score", "log.jsonl", "--checks", "checks.yaml", *flags]
    return command(*arguments, GITHUB_STEP_SUMMARY="summary.md")


def test_the_summary_counts_what_the_step_wrote_and_keeps_the_failures():
    Path("summary.md").write_bytes(b"x" * (earlier := MIB - 8000))
    score(["発送"] * 100 + ["遅延"], "--markdown", "whole.md")
    added = Path("summary.md").read_bytes()[earlier:].decode()
    assert "Gate: FAIL" in added and "Failures of log.jsonl › conversation 101" in added
    assert added.index("| FAIL |") < added.index("| PASS |")
    assert re.search(r"Left out to fit GitHub's limit: \d+ table rows", added)
    assert "Left out" not in Path("whole.md").read_text()
    errors = [score(["遅延"] * 10).stderr for _ in range(10)]
    assert "summary is full" in errors[-1] and Path("summary.md").stat().st_size < MIB


def test_a_summary_that_fits_is_the_whole_report():
    score(["発送", "遅延"], "--markdown", "whole.md")
    assert Path("summary.md").read_text() == "\n" + Path("whole.md").read_text()


TEXT = st.text("a語|<`\n", min_size=1, max_size=200).map("x{}".format)
BLOCK = st.one_of(
    TEXT,
    TEXT.map(Heading),
    st.builds(Bullets, st.lists(TEXT)),
    st.builds(Table, TEXT, st.just(["a"]), st.lists(TEXT.map(lambda t: [t])), st.booleans()),
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(BLOCK, max_size=8), st.integers(1000, 2000))
def test_only_whole_lines_are_left_out_and_never_in_silence(blocks, limit):
    text, whole = fitted(blocks, limit, "More."), to_markdown(blocks)
    assert 0 < len(text.encode()) <= limit
    assert text.count("<details>") == text.count("</details>")
    if "Left out" in text:
        assert set(text.splitlines()[:-1]) <= {"", *whole.splitlines()}
    else:  # Only the heading of an empty table or list may be missing.
        assert all(line.startswith("#") for line in {*whole.split("\n")} - {*text.split("\n")})


# The attributes that junit-10.xsd requires, those that it also allows, and the children.
OUTCOME = ("", "type message", "")
SCHEMA = {
    "testsuites": ("", "name time tests failures errors", "testsuite"),
    "testsuite": ("name tests failures errors", "time skipped", "testcase"),
    "testcase": ("name", "time classname", "failure error skipped"),
} | dict.fromkeys(("failure", "error", "skipped"), OUTCOME)


def test_junit_has_only_what_the_schema_allows_even_with_control_characters():
    codes = "\x00\x08\x1b[31m\ufffe]]>"
    tests = [short("a"), short("b\x1b", False), short("c", enabled=False)]
    echo_project(tests, f"def reply(message): return message + {codes!r}")
    command("run", "--junit", "run.xml")
    score([codes], "--junit", "score.xml")
    for file in ("run.xml", "score.xml"):
        root = ElementTree.parse(file).getroot()
        assert root.find("*/*/failure") is not None
        for element in root.iter():
            required, optional, children = (set(names.split()) for names in SCHEMA[element.tag])
            assert required <= element.attrib.keys() <= required | optional
            assert {child.tag for child in element} <= children
            assert re.fullmatch(r"\d+\.\d{3}", element.get("time", "0.000"))
