"""What one attempt leaves behind does not reach the next, and does not pile up."""

import gc
import threading

from agentic_test import EvalCase, EvalCheck, EvalSuite

SUITE = EvalSuite("s", [EvalCase.text(f"c{n}", "hi", [EvalCheck.max_steps(4)]) for n in range(4)])


def test_with_a_timeout_no_attempt_sees_the_thread_local_state_of_another():
    local, seen = threading.local(), []

    def agent(text):
        seen.append(hasattr(local, "history"))
        local.history = [text]
        return "ok"

    SUITE.run(agent, timeout=30, concurrency=1)
    assert seen == [False] * 4


def test_an_agent_has_its_garbage_collected_as_often_as_without_us():
    seen = set()

    def agent(_):
        seen.add(gc.get_threshold())
        return "ok"

    SUITE.run(agent)
    assert seen == {gc.get_threshold()}
