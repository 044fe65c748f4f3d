"""`Asker`: send requests to a live model, within its rate limit and a limit on the cost."""

import threading
import time
from contextlib import suppress
from typing import NamedTuple

import httpx

from agentic_test.analysis.drift.steps import Step
from agentic_test.dialects.conversation import Reply, Usage
from agentic_test.dialects.json_access import text
from agentic_test.errors import NoPriceError
from agentic_test.evals.execution import retries
from agentic_test.redaction.messages import excerpt
from agentic_test.trace.cost import cost_of_answer
from agentic_test.trace.observed import ObservedCall
from agentic_test.wire.bodies import JsonBody
from agentic_test.wire.body_parsing import parse_response_body
from agentic_test.wire.client import http_client
from agentic_test.wire.messages import Request, Response

_TOO_MANY_REQUESTS = 429
# While other calls are answered, a call may lose its turn this often without using up a retry.
_MAX_TURNS_LOST = 30


class Answer(NamedTuple):
    """A model's reply with its cost, or else the reason why there is none."""

    reply: Reply | None = None
    cost: float | None = None
    error: str = ""


def cost_of(observed: ObservedCall, model: str, usage: Usage | None) -> float | None:
    """A call's cost in US dollars, or None if that cannot be told."""
    with suppress(NoPriceError):
        return cost_of_answer(observed, model, usage) if usage else None
    return None


def estimate(step: Step, model: str) -> float | None:
    """What a step would cost if this model used as many tokens as were recorded, with no cache."""
    usage = step.reply.usage or Usage(len(str(step.body)) // 4, len(str(step.reply)) // 4)
    observed = ObservedCall(step.request.route, step.request.body, None)
    return cost_of(observed, model, Usage(usage.input_tokens, usage.output_tokens))


class Asker:
    """It may be used from several threads. Once it has `stopped`, it sends nothing more."""

    def __init__(self, retry_limit: int, max_cost: float | None) -> None:
        self._retry_limit, self._max_cost = retry_limit, max_cost
        self._lock = threading.Lock()
        # A rate limit that one call meets holds back all of them.
        self._not_before = 0.0
        self._answers = 0
        self.spent = 0.0
        self.stopped: str | None = None

    def _send(self, request: Request) -> httpx.Response | str:
        time.sleep(max(self._not_before - time.monotonic(), 0))
        if self.stopped:
            return self.stopped
        client: httpx.Client = http_client()
        try:
            return client.post(request.url, content=request.data, headers=request.headers)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            return f"{type(error).__name__}: {excerpt(str(error), 200)}"

    def _send_with_retries(self, request: Request) -> httpx.Response | str:
        failures, turns_lost, answers = 0, 0, self._answers
        while True:
            sent = self._send(request)
            status = 503 if isinstance(sent, str) else sent.status_code
            if self.stopped or not (status in (408, _TOO_MANY_REQUESTS) or status >= 500):
                return sent
            is_busy = status == _TOO_MANY_REQUESTS and turns_lost < _MAX_TURNS_LOST
            if is_busy and self._answers > answers:
                turns_lost += 1
            else:
                failures += 1
            answers = self._answers
            asked = None if isinstance(sent, str) else retries.retry_after(sent.headers)
            if failures > self._retry_limit or (asked or 0) > retries.MAX_DELAY:
                return sent
            wait = asked or retries.FIRST_DELAY * 2.0 ** max(failures - 1, 0)
            with self._lock:
                self._not_before = max(self._not_before, time.monotonic() + wait)

    def ask(self, step: Step, request: Request, model: str) -> Answer:
        """The answer to one request."""
        sent = self._send_with_retries(request)
        if isinstance(sent, str):
            return Answer(error=sent)
        body = parse_response_body(sent.content, sent.headers.get("content-type", ""))
        response = Response(sent.status_code, dict(sent.headers), body)
        observed = ObservedCall(step.request.route, JsonBody(step.body), response)
        observed.url = request.plain_url
        if not observed.answered:
            said = text(body.value, "error", "message") or sent.text
            error = f"status {sent.status_code}: {excerpt(said, 200)}"
            if sent.status_code in (401, 402, 403):
                self.stopped = f"the provider refused the key ({error}). Check it, or pass --header"
            return Answer(error=error)
        reply, problem = observed.reading
        usage, named = (reply.usage, reply.model) if reply else (None, "")
        cost = cost_of(observed, named or model, usage) or cost_of(observed, model, usage)
        self._count(cost or estimate(step, model) or 0)
        if problem or reply is None or reply.pending:
            return Answer(error=f"its reply cannot be read: {problem or 'it holds no generation'}")
        return Answer(reply, cost)

    def _count(self, cost: float) -> None:
        with self._lock:
            self._answers += 1
            self.spent += cost
            if self._max_cost is not None and self.spent >= self._max_cost:
                self.stopped = (
                    f"calls have cost ${self.spent:.4f}, and the limit is ${self._max_cost:g}"
                )
