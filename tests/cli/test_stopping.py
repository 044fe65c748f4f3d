"""Ctrl-C and SIGTERM leave the reports, and any saved run has a page."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.command import ROOT, command, copy_shop, echo_project, report, short, write

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="It has no such signals")

SLEEPS = """
import time
def reply(message):
    if message == "slow":
        print("waiting", flush=True)
        time.sleep(60)
    return message
"""
# This reporter runs before the next one, so its signal comes while reports are being written.
SIGNALS_AGAIN = """
import os, signal
from agentic_test import register_reporter
def again(report):
    os.kill(os.getpid(), signal.SIGTERM)
    return "whole"
register_reporter("again", again)
"""
CASES = [short("Broken", passes=False), short("Slow") | {"message": "slow"}]


def in_new_process(*arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "agentic_test", *arguments, "--format", "text"],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def stopped(number, *flags):
    with in_new_process("run", "--concurrency", "1", *flags) as process:
        wanted = {"waiting", "Broken"}
        while wanted:
            line = process.stdout.readline()
            assert line
            wanted = {word for word in wanted if word not in line}
        process.send_signal(number)
        process.communicate(timeout=20)
    return process.returncode


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_two_signals_leave_every_report_while_a_sync_agent_sleeps(number):
    echo_project(CASES, SLEEPS, 'plugins = ["plugin"]')
    write("plugin.py", SIGNALS_AGAIN)
    flags = ["--html=r.html", "--junit=r.xml", "--json=r.json", "--report=again=r.txt"]
    assert stopped(number, *flags) == 128 + number
    assert all("Broken" in Path(name).read_text() for name in ("r.html", "r.xml"))
    assert Path("r.txt").read_text() == "whole"
    run = json.loads(Path("r.json").read_text())
    assert run["interrupted"] and [len(case["attempts"]) for case in run["cases"]] == [1, 0]


@pytest.mark.slow
def test_a_first_signal_during_the_reports_changes_only_the_exit_code():
    echo_project([short("a")], settings='plugins = ["plugin"]')
    write("plugin.py", SIGNALS_AGAIN)
    with in_new_process("run", "--report=again=r.txt") as process:
        process.communicate(timeout=20)
    assert (process.returncode, Path("r.txt").read_text()) == (143, "whole")


def test_a_signal_while_an_attempt_is_saved_does_not_lose_it(monkeypatch):
    from agentic_test.reports.journal import Journal

    def add(*arguments, real=Journal.add):
        signal.raise_signal(signal.SIGTERM)
        real(*arguments)

    monkeypatch.setattr(Journal, "add", add)
    write("checks.yaml", "expect: {contains: hello}")
    talk = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
    write("a.json", talk), write("b.json", talk)
    echo_project([short("a")])
    for arguments in (["score", "a.json", "b.json", "--checks", "checks.yaml"], ["run"]):
        run = report(*arguments, code=143)
        assert sum(len(case["attempts"]) for case in run["cases"]) == 1
        assert run["cases"][0]["attempts"][0]["threadId"] in command("runs", "show").stdout
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.slow
def test_an_agent_can_still_end_its_own_forked_process():
    agent = """
import multiprocessing, time
def reply(message):
    context = multiprocessing.get_context("fork")
    began = context.Event()
    child = context.Process(target=lambda: (began.set(), time.sleep(30)))
    child.start(), began.wait(), child.terminate(), child.join()
    return message if child.exitcode == -15 else str(child.exitcode)
"""
    echo_project([short("a")], agent)
    with in_new_process("run") as process:
        text, _ = process.communicate(timeout=20)
    assert process.returncode == 0, text


@pytest.mark.slow
def test_a_stopped_sweep_reports_the_cases_that_it_had_finished(monkeypatch):
    from agentic_test.analysis.faults.eval_cases import CaseSweep

    swept = []

    def run(sweep, count, real=CaseSweep.run):
        if swept:
            signal.raise_signal(signal.SIGTERM)
        swept.append(sweep.name)
        return real(sweep, count)

    monkeypatch.setattr(CaseSweep, "run", run)
    copy_shop()
    result = report("faults", "--html", "r.html", code=143)
    assert {one["recording"] for one in result["results"]} == set(swept)
    assert result["not_swept"] and not result["passed"]
    page = Path("r.html").read_text()
    assert "the command was interrupted" in page and "<h2>PASS" not in page


def test_a_stopped_calibration_reports_the_rows_that_were_judged():
    judge = """
import signal, threading, time
def judge(rubric, text):
    if text == "stop":
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        time.sleep(0.3)
    return 9
"""
    echo_project([], judge, 'judge = "bot:judge"')
    write("labels.csv", "text,label\nfine,pass\nstop,pass\nlater,fail\n")
    flags = ["--rubric=Right?", "--concurrency=1", "--repeats=1", "--json=r.json", "--html=r.html"]
    assert command("calibrate", "labels.csv", *flags).returncode == 143
    result = json.loads(Path("r.json").read_text())
    assert result["n"] + result["notJudged"] == 3 and result["notJudged"]
    assert "it was interrupted" in Path("r.html").read_text()


@pytest.mark.slow
def test_a_killed_run_gets_its_page():
    echo_project(CASES, SLEEPS)
    run = report("run", "--filter", "Broken", code=1)
    journal = Path(".agentic-test/runs", run["id"], "run.jsonl")
    # A killed run has no last line, or half of one.
    journal.write_bytes(journal.read_bytes()[:-20])
    for name in ("latest", run["cases"][0]["attempts"][0]["threadId"]):
        assert command("runs", "show", name, "--html", f"{name}.html").returncode == 0
        page = Path(f"{name}.html").read_text()
        assert "Broken" in page and "the run was interrupted" in page
    assert command("runs", "show", "--html", journal).returncode == 2
    assert command("runs", "show", "--html", "evals/a.json").returncode == 2


@pytest.mark.parametrize("name", ["run-1.jsonl", "run-1-with-images.jsonl", "report-1.json"])
def test_a_run_of_an_earlier_release_gets_its_page(name):
    shutil.copy(ROOT / "tests/frozen" / name, name)
    assert command("runs", "show", name, "--html", "r.html").returncode == 0
    assert 'class="attempt' in Path("r.html").read_text()
