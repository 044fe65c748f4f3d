"""Replay, against vcrpy, cassetter and the floor: the same calls answered from memory."""

import gc
import itertools
import random
from functools import partial

import cassetter
import httpx2
import openai
import vcr
from support.loopback import Loopback, in_dialect
from timing import ratios, reported_ratios, table, wall_time_of

from agentic_test import use_cassette
from agentic_test.cassette.guard import watching_outside
from agentic_test.dialects.placeholders import placeholders_for_run

WORDS = ["order", "parcel", "refund", "invoice", "late", "broken", "thanks", "please", "today"]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": f"tool_{n}",
            "description": "Looks something up for the customer. " * 3,
            "parameters": {"type": "object", "properties": {"order": {"type": "string"}}},
        },
    }
    for n in range(5)
]


def prose(seed, words):
    return f"{seed} " + " ".join(random.Random(seed).choices(WORDS, k=words))


QUESTIONS = [prose(n, 150) for n in range(300)]
ORDERS = random.Random(0)


def through_sdk(http, url):
    create = openai.OpenAI(
        api_key="test", base_url=f"{url}/v1", http_client=http
    ).chat.completions.create

    def chat(**body):
        answer = create(model="m", **body)
        return sum(1 for _ in answer) if body.get("stream") else answer.choices[0].message.content

    return chat


def through_httpx2(http, url):
    def chat(**body):
        with http.stream(
            "POST", f"{url}/v1/chat/completions", json={"model": "m", **body}
        ) as answer:
            if body.get("stream"):
                return sum(1 for _ in answer.iter_lines())
            answer.read()
            return answer.json()["choices"][0]["message"]["content"]

    return chat


def conversation(steps, chat):
    messages = [{"role": "system", "content": "You answer questions about orders."}]
    for question in QUESTIONS[:steps]:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": chat(messages=messages, tools=TOOLS)})
    return messages


def separate(calls, chat):
    return [chat(messages=[{"role": "user", "content": text}]) for text in QUESTIONS[:calls]]


def shuffled(calls, chat):
    """Each run asks in an order of its own, so no call is the next one that was recorded."""
    texts = ORDERS.sample(QUESTIONS[:calls], calls)
    return {text: chat(messages=[{"role": "user", "content": text}]) for text in texts}


def stream(events, chat):
    return chat(messages=[{"role": "user", "content": str(events)}], stream=True)


LOADS = {
    "3-step test": partial(conversation, 3),
    "50-step agent": partial(conversation, 50),
    "300 separate calls": partial(separate, 300),
    "300 calls, shuffled": partial(shuffled, 300),
    "2,000-event stream": partial(stream, 2000),
}


def model(request):
    asked = request.body.value["messages"][-1]["content"]
    return prose(asked[:9], int(asked) if request.body.value.get("stream") else 150)


def tools(folder):
    matching = ["method", "uri", "body"]
    return {
        "agentic-test": lambda record: use_cassette(
            folder / "ours.json", mode="record" if record else "replay"
        ),
        "cassetter": lambda record: cassetter.use_cassette(
            folder / "cassetter.yaml",
            record_mode="all" if record else "none",
            match_on=["method", "uri", "json_body"],
        ),
        "vcrpy": lambda record: vcr.use_cassette(
            str(folder / "vcr.yaml"), record_mode="all" if record else "none", match_on=matching
        ),
    }


def as_sent(answer):
    headers = {"content-type": answer.content_type}
    if not isinstance(answer.body, bytes):
        return headers, answer.body[0]
    return headers | {"content-length": str(len(answer.body))}, answer.body


def contenders(load, client, folder):
    """Clients are made once, outside the timing. Opening and closing the cassette is inside."""
    folder.mkdir()
    runs = {}
    with Loopback(model) as server:
        chat = client(httpx2.Client(), server.url)
        expected = load(chat)
        answers = [in_dialect(request, model(request)) for request in server.requests]
        for name, cassette in tools(folder).items():
            with cassette(record=True):
                load(chat)

            def replay(cassette=cassette):
                with cassette(record=False):
                    assert load(chat) == expected

            runs[name] = replay
    ready = itertools.cycle(map(as_sent, answers))

    def from_memory(_):
        headers, body = next(ready)
        return httpx2.Response(200, headers=headers, stream=httpx2.ByteStream(body))

    floor = client(httpx2.Client(transport=httpx2.MockTransport(from_memory)), server.url)

    def unrecorded():
        assert load(floor) == expected or load.func is shuffled  # It answers in one order.

    return {"floor": unrecorded, **runs}


def compare(folder, title, client, names, seconds=24):
    rows = []
    for name in names:
        rivals = contenders(LOADS[name], client, folder / f"{title} {name}")
        gc.freeze()  # Or a walk over the SDKs' own objects would land on whoever was running.
        floor, times = ratios(rivals, seconds)
        gc.unfreeze()
        rows.append([name, f"{floor * 1000:.1f} ms", *(f"{t:.2f}" for t in times.values())])
    table(f"Replay through {title}, in times the floor", ["load", "floor", *times], rows)


def as_under_pytest(folder):
    """The pytest plugin holds the patches and the placeholder keys for a whole replay run."""
    rivals = contenders(LOADS["3-step test"], through_sdk, folder / "held")

    def held():
        with watching_outside((), refusing=True), placeholders_for_run():
            rivals["agentic-test"]()  # Warm up, so that the timed test is not the run's first.
            return wall_time_of(rivals["agentic-test"])

    def floor():
        rivals["floor"]()
        return wall_time_of(rivals["floor"])

    gc.freeze()
    base, times = reported_ratios({"floor": floor, "held": held}, seconds=4)
    gc.unfreeze()
    row = [f"{base * 1000:.1f} ms", f"{times['held']:.2f}"]
    table("The 3-step test with the patches in place, as under pytest", ["floor", "ours"], [row])


def three_steps(folder):
    compare(folder, "the openai SDK", through_sdk, ["3-step test"], seconds=8)
    as_under_pytest(folder)


def main(folder):
    compare(folder, "the openai SDK", through_sdk, LOADS)
    as_under_pytest(folder)
    compare(folder, "a bare httpx2 client", through_httpx2, LOADS)
