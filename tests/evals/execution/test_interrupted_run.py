"""Ctrl-C keeps the answers that the attempts under way have paid for."""

import pytest
from support.calls import PRELUDE, python
from support.command import write

RUN = """
import asyncio, signal, sys, threading, time

everyone_has_an_answer = threading.Barrier(4)

def wait_for_ctrl_c():
    if os.getenv("STOP"):
        if everyone_has_an_answer.wait(30) == 0:
            signal.raise_signal(signal.SIGINT)
        time.sleep(60)

def sync_agent(text):
    say(text)
    wait_for_ctrl_c()
    return say(text + " again")

async def async_agent(text):
    await asyncio.to_thread(say, text)
    threading.Thread(target=wait_for_ctrl_c, daemon=True).start()
    await asyncio.sleep(60 if os.getenv("STOP") else 0)
    return await asyncio.to_thread(say, text + " again")

signal.signal(signal.SIGINT, signal.default_int_handler)
cases = [EvalCase.text(name, name, [EvalCheck.succeeded()]) for name in "abcd"]
EvalSuite("s", cases).run(globals()[sys.argv[1]], cassettes="cassettes", concurrency=4)
"""


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["sync_agent", "async_agent"])
def test_the_next_run_pays_only_for_what_is_left(agent, server):
    write("pyproject.toml", "[tool.agentic-test]")
    write("run.py", PRELUDE + RUN)
    python("run.py", agent, STOP="1")
    assert len(server.requests) == 4
    result = python("run.py", agent)
    assert result.returncode == 0, result.stderr
    assert len(server.requests) == 8
