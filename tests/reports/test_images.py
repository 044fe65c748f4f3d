"""Images, files, a history and required checks in the reports of a run."""

import base64
import json
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.browser import serving
from support.command import command, echo_project, report, write
from support.receipts import receipt

from agentic_test.errors import InputError
from agentic_test.evals.results import images
from agentic_test.evals.results.records import Trial
from agentic_test.evals.results.verdicts import CheckResult, checks_pass
from agentic_test.reports.journal import read_run
from agentic_test.reports.run_report import RunReport, Shard, merge
from agentic_test.reports.store import Store

KEY = "sk-proj-" + "Zx81Qw7Lm2Pa9Rt4Vb6Nc3Kd5Hf0Gj1Ys8Ue2Io7"
SCRIPT = '<svg xmlns="http://www.w3.org/2000/svg"><script>alert("attached")</script></svg>'
AGENT = "def reply(message, history, attachments): return message"
PNG = receipt("4.50", "8.00")
ENCODED = base64.b64encode(PNG).decode()


@pytest.fixture(autouse=True)
def project():
    message = {"text": "Total?", "images": ["a.png", "b.svg"], "files": "c.html"}
    history = [
        {"role": "user", "content": f"<b>My key</b> is {KEY}"},
        {"role": "assistant", "content": "Noted."},
    ]
    test = {"messages": [message], "history": history, "repeats": 2}
    tests = [test | {"name": word, "expect": {"contains": word}} for word in ("Total", "Sum")]
    echo_project(tests, AGENT)
    Path("evals/a.png").write_bytes(PNG)
    write("evals/b.svg", SCRIPT), write("evals/c.html", SCRIPT)


def test_each_report_has_an_image_once_and_other_files_by_name():
    flags = ["--html", "r.html", "--junit", "r.xml", "--markdown", "r.md", "--json", "r.json"]
    done = command("run", "--format", "text", *flags)
    assert done.returncode == 1, done.stderr
    journal = Store(Path()).find() / "run.jsonl"
    whole = [Path(name).read_text() for name in ("r.html", "r.json", journal)]
    whole += [read_run(Path(name)).to_html() for name in ("r.json", journal)]
    for text in whole:
        assert text.count(ENCODED) == 1
        assert "c.html" in text and "Noted." in text and KEY not in text
        assert "alert(" not in text and base64.b64encode(SCRIPT.encode()).decode() not in text
    for text in (done.stdout + done.stderr, Path("r.xml").read_text(), Path("r.md").read_text()):
        assert "attached: a.png, b.svg, c.html" in text and ENCODED not in text


def test_a_copy_of_a_run_and_merged_shards_keep_the_images():
    run = RunReport.model_validate(report("run", code=1))
    run.shard = Shard(index=1, count=1, suite="")
    for other in (RunReport.model_validate(run.model_dump(by_alias=True)), merge([run])):
        assert list(other.images.values()) == [ENCODED]


def test_past_the_limit_only_failures_keep_their_images(monkeypatch):
    monkeypatch.setattr(images, "MAX_SIZE", len(PNG))
    assert report("run", "--filter", "Total")["images"] == {}
    assert list(report("run", code=1)["images"].values()) == [ENCODED]


def test_an_image_that_holds_a_known_secret_is_left_out():
    Path("evals/a.png").write_bytes(PNG + KEY.encode())
    assert report("run", code=1, OPENAI_API_KEY=KEY)["images"] == {}


@pytest.mark.parametrize("damage", [{"0" * 16: '");}</style>'}, {"0" * 16: 1}, []])
def test_damaged_images_in_a_report_are_refused(damage):
    write("r.json", report("run", code=1) | {"images": damage})
    with pytest.raises(InputError, match="damaged"):
        read_run(Path("r.json"))


def test_an_edited_report_cannot_put_another_type_into_the_page():
    text = json.dumps(report("run", code=1)).replace("image/png", "image/svg+xml")
    write("r.json", text)
    assert ENCODED not in read_run(Path("r.json")).to_html()


def test_a_paused_turn_and_its_answers_are_shown_without_their_secrets():
    agent = (
        "from agentic_test import AgentResult\n"
        "def reply(message, approve, resume):\n"
        "    asked = {'tool': 'pay', 'password': 'hunter2'}\n"
        "    return 'Done' if resume else AgentResult(status='paused', waits_for=[asked])"
    )
    said = ["Pay", {"approve": True}, {"resume": {"password": "pin7"}}]
    echo_project([{"name": "a", "messages": said, "expect": {"contains": "Done"}}], agent)
    run = report("run", "--html", "r.html")
    turns = run["cases"][0]["attempts"][0]["turns"]
    assert [(turn["message"], turn["status"]) for turn in turns] == [
        ("Pay", "paused"),
        ("(approved)", "paused"),
        ('(resumed with {"password": "[REDACTED]"})', "replied"),
    ]
    html = Path("r.html").read_text()
    assert "Agent (paused)" in html and "waits for: " in html and "(approved)" in html
    assert "hunter2" not in html + json.dumps(run) and "pin7" not in html


@pytest.mark.parametrize("threshold", [None, 0.5])
@pytest.mark.parametrize("weight", [0, 1])
@pytest.mark.parametrize(
    "undecided, words", [(None, "failed"), ("no evidence", "could not decide")]
)
def test_a_required_check_cannot_be_outweighed(threshold, weight, undecided, words):
    heavy = CheckResult(description="a", passed=True, reason="", weight=9)
    needed = CheckResult(
        description="b", passed=False, reason="no b", weight=weight, undecided=undecided
    )
    assert checks_pass([heavy, needed], 0.5)
    needed.required = True
    assert not checks_pass([heavy, needed], threshold)
    given = {"checks": [heavy, needed], "threshold": threshold}
    attempt = Trial(attempt=1, outcome="failed", source="live", thread_id="t", **given)
    assert attempt.reasons == [f"a required check {words}: no b"]


@pytest.mark.slow
class TestInABrowser:
    @staticmethod
    def shows_the_receipt(place):
        image = place.get_by_role("img", name="a.png").first
        expect(image).to_be_visible()
        assert image.bounding_box()["width"] > 100

    @pytest.mark.parametrize("eager", [400, 0])
    def test_the_file(self, page, looks_right, monkeypatch, eager):
        monkeypatch.setattr("agentic_test.evals.results.page.MAX_EAGER", eager)
        command("run", "--html", "r.html")
        page.goto(Path("r.html").absolute().as_uri())
        self.shows_the_receipt(page)
        expect(page.locator(".earlier").first).to_contain_text("<b>My key</b> is [REDACTED]")
        looks_right("images")

    def test_a_served_comparison_marks_a_changed_image(self, page):
        before = report("run", code=1)["id"]
        Path("evals/a.png").write_bytes(receipt("1.00"))
        after = report("run", code=1)["id"]
        with serving() as served:
            page.goto(served.link(f"/compare?a={before}&b={after}"))
            page.locator(".pair > summary").first.click()
            for side in page.locator(".pair[open] .differs").all():
                self.shows_the_receipt(side)
            expect(page.locator(".pair[open] .differs")).to_have_count(2)


def test_the_line_of_a_case_that_passes_shows_that_it_ended_paused():
    write("pyproject.toml", '[tool.agentic-test]\nagent = "bot:reply"')
    write(
        "bot.py",
        "from agentic_test import AgentResult\n"
        "def reply(message): return AgentResult('Wait.', status=message)",
    )
    tests = [
        {"name": s, "messages": [s], "expect": {"contains": "Wait"}} for s in ("paused", "replied")
    ]
    write("evals/a.json", json.dumps({"tests": tests}))
    lines = command("run", "--format", "text").stdout.splitlines()
    passed = sorted(line for line in lines if line.startswith("PASS"))
    assert ["ended paused" in line for line in passed] == [True, False]
