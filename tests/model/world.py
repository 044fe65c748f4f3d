"""What a project talks to: a model that gives a new sample on each call, and a service.

A sample is named `s1`, `s2` and so on. An answer names its own sample and all those in its
request, so the last answer of a conversation tells exactly which samples led to it.
"""

import json
import os
import re
import signal
import threading
import zlib
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

API_KEY = "sk-dummy-openai-7Hq2Lm9Xc4Vb8Nz1"
SHOP_TOKEN = "dummy9fK3xQ7mZ2pL8vR4tY6w"
WRONG = "wrong"
# In US dollars, from the published prices and the tokens that our answers report.
CHAT_PRICE, EMBEDDING_PRICE = (10 * 0.15 + 5 * 0.60) / 1e6, 3 * 0.02 / 1e6


def samples_in(text):
    return {int(number) for number in re.findall(r"\bs(\d+)\b", text)}


@dataclass(frozen=True)
class Outage:
    """The model answers `status` to the last call about a topic, and to all later calls if the
    outage is `lasting`. With `early`, it starts at the first call about the topic."""

    status: int
    at: str
    early: bool = False
    lasting: bool = False


@dataclass(frozen=True)
class Kill:
    """All processes of the run get a signal while they wait for a call, chosen as for `Outage`."""

    signal: str
    at: str
    early: bool = False


@dataclass(frozen=True)
class WrongAnswer:
    """The model gives an answer that fails this test."""

    at: str


@dataclass(frozen=True)
class BrokenMcpServer:
    """The MCP server exits as soon as it is started."""


@dataclass(frozen=True)
class OutOfMoney:
    """`--max-cost` of an eval run pays for this many chat calls."""

    calls: int


@dataclass(frozen=True)
class Sample:
    number: int
    request: str
    wrong: bool


class World(ThreadingHTTPServer):
    """`calls` lists what the model and the service were asked since `begin_run`."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.samples = []
        self._lock = threading.Lock()
        self.begin_run()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def begin_run(self, trouble=None, repeat=()):
        """Each sample in `repeat` is given once more, if exactly its request comes again."""
        self.calls = []
        self.billed = 0.0
        self.trouble_came = False
        self._trouble = trouble
        self._to_repeat = [self.samples[number] for number in sorted(repeat)]
        self._process_group = None

    def watch(self, process_group):
        self._process_group = process_group

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        with suppress(ConnectionError):  # A run that is killed hangs up.
            raise

    def answer(self, path, body):
        """The status and the JSON body of the response."""
        with self._lock:
            if path == "/service":
                self.calls.append("service")
                return 200, {"receipt": f"s{self._sample(body['note']).number}"}
            self.calls.append("model")
            if self.trouble_came and isinstance(self._trouble, Outage) and self._trouble.lasting:
                return _error(self._trouble.status)
            if path == "/v1/embeddings":
                self.billed += EMBEDDING_PRICE
                return 200, _embeddings(body["input"])
            return self._chat(body)

    def _sample(self, request, wrong=False):
        for sample in self._to_repeat:
            if sample.request == request:
                self._to_repeat.remove(sample)
                return sample
        self.samples.append(Sample(len(self.samples), request, wrong))
        return self.samples[-1]

    def _chat(self, body):
        request = _meaning(body["messages"])
        topic = re.search(r"About (\S+):", request)[1]
        turn = sum(message["role"] == "assistant" for message in body["messages"])
        offered = [tool["function"]["name"] for tool in body.get("tools") or []]
        in_prompt = "".join(re.findall(r"Functions: \[(.*?)\]", request)).split()
        plan = _plan(offered + in_prompt)
        last = turn >= len(plan)
        wrong = False
        match self._trouble:
            case Outage(status, at, early) if at == topic and (early or last):
                self.trouble_came = True
                return _error(status)
            case Kill(name, at, early) if at == topic and (early or last) and not self.trouble_came:
                self.trouble_came = True
                os.killpg(self._process_group, signal.Signals[name])
            case WrongAnswer(at) if at == topic and last:
                self.trouble_came = wrong = True
        self.billed += CHAT_PRICE
        sample = self._sample(request, wrong)
        if last:
            words = [f"s{number}" for number in sorted(samples_in(request) | {sample.number})]
            return 200, _completion({"content": " ".join(words + [WRONG] * sample.wrong)}, "stop")
        # A second turn repeats the arguments of the first, which a stateful tool notices.
        note = re.search(r"note-s\d+", f"{request} note-s{sample.number}")[0]
        if in_prompt:
            lines = [
                f"{name}({note + suffix!r})  # s{sample.number}" for name, suffix in plan[turn]
            ]
            return 200, _completion({"content": "\n".join(lines)}, "stop")
        calls = [
            {
                "id": f"call-s{sample.number}-{place}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps({"note": note + suffix})},
            }
            for place, (name, suffix) in enumerate(plan[turn])
        ]
        return 200, _completion({"content": None, "tool_calls": calls}, "tool_calls")


def _plan(tools):
    """The tool calls of each turn: a tool's name, and what to add to its argument."""
    first = [(name, "") for name in sorted(tools)]
    if "concurrent_tool" in tools:
        first.append(("concurrent_tool", " again"))
    if "stateful_tool" in tools:
        return [first, [("stateful_tool", "")]]
    if first:
        return [first]
    return []


def _meaning(messages):
    """A request as text, without what may differ between two runs that ask the same."""
    text = "\n".join(sorted(json.dumps(message, sort_keys=True) for message in messages))
    return re.sub(r"Today is [\d-]+", "Today", text).replace(SHOP_TOKEN, "[REDACTED]")


def _error(status):
    return status, {"error": {"message": "Please try again later.", "code": status}}


def _embeddings(texts):
    data = [
        {"object": "embedding", "index": index, "embedding": [zlib.crc32(text.encode()) / 4, 0.5]}
        for index, text in enumerate(texts)
    ]
    usage = {"prompt_tokens": 3, "total_tokens": 3}
    return {"object": "list", "model": "text-embedding-3-small", "data": data, "usage": usage}


def _completion(message, reason):
    return {
        "id": "reply",
        "object": "chat.completion",
        "created": 1,
        "model": "gpt-4o-mini",
        "choices": [
            {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": reason}
        ],
        "usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15},
    }


def _as_stream(completion):
    (choice,) = completion["choices"]
    delta = choice["message"]
    for index, call in enumerate(delta.get("tool_calls", [])):
        call["index"] = index
    choices = [{"delta": delta}, {"delta": {}, "finish_reason": choice["finish_reason"]}]
    chunks = [
        completion | {"object": "chat.completion.chunk", "choices": [{"index": 0, **choice}]}
        for choice in choices
    ]
    return "".join(f"data: {event}\n\n" for event in [*map(json.dumps, chunks), "[DONE]"])


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_POST(self):
        length = int(self.headers.get("content-length", 0))
        data = self.rfile.read(length)
        if not data or len(data) < length:
            return  # The run was killed while it sent the request.
        body = json.loads(data)
        status, answer = self.server.answer(self.path, body)
        content_type, text = "application/json", json.dumps(answer)
        if status == 200 and body.get("stream"):
            content_type, text = "text/event-stream", _as_stream(answer)
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.send_header("content-length", len(text))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
