import copy
import json
import re

import pytest
from botocore.eventstream import EventStreamBuffer
from support.calls import post
from support.corpus import conversations, exchanges_of, raw_answer, target
from support.loopback import Loopback

from agentic_test import CassetteMismatchError, use_cassette

pytestmark = pytest.mark.filterwarnings("ignore:A call ended in status 429")


def meaning(data, content_type):
    """The answer as JSON values or events, read without any code of ours."""
    if "eventstream" in content_type:
        buffer = EventStreamBuffer()
        buffer.add_data(data)
        return [(event.headers, json.loads(event.payload)) for event in buffer]
    if "event-stream" in content_type:
        fields = re.findall(r"^(data|event): ?(.*?)\r?$", data.decode(), re.M)
        return [(name, json.loads(text) if text[:1] == "{" else text) for name, text in fields]
    return data if content_type == "text/plain" else json.loads(data)


def prompts(value, place="$"):
    """Each prompt string of a request: its path, its holder and its key."""
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        here = f"{place}[{key}]" if isinstance(key, int) else f"{place}.{key}"
        if isinstance(inner, dict | list):
            if key not in ("tools", "toolConfig"):
                yield from prompts(inner, here)
        elif isinstance(inner, str) and (
            key in ("content", "text", "system", "instructions", "input", "inputText")
            or place == "$.input"
        ):
            yield here, value, key


def record(path, exchanges):
    answers = iter(exchanges)
    with Loopback(lambda _: raw_answer(next(answers))) as server, use_cassette(path):
        for exchange in exchanges:
            post(server, exchange["request"]["json"], target(exchange))
    return server


@pytest.mark.parametrize("source", conversations())
def test_real_traffic_replays_equal_and_each_changed_prompt_is_found(source, tmp_path):
    exchanges = exchanges_of(source)
    path, again = tmp_path / "one.json", tmp_path / "two.json"
    record(again, exchanges)
    stopped = record(path, exchanges)
    kept = [exchange for exchange in exchanges if exchange["response"]["status"] != 429]
    if not kept:
        assert not path.exists()
        return
    assert path.read_bytes() == again.read_bytes()

    with use_cassette(path, mode="replay") as cassette:
        for exchange in kept:
            answer = post(stopped, exchange["request"]["json"], target(exchange))
            original = raw_answer(exchange)
            kind = original.content_type
            assert (answer.status_code, answer.headers["content-type"]) == (original.status, kind)
            assert meaning(answer.content, kind) == meaning(original.body, kind)
        cassette.verify_exhausted()

    for exchange in kept:
        sent = copy.deepcopy(exchange["request"]["json"])
        for place, holder, key in prompts(sent):
            before = holder[key]
            holder[key] += " (changed)"
            with pytest.raises(CassetteMismatchError) as caught, use_cassette(path, mode="replay"):
                post(stopped, sent, target(exchange))
            assert [difference.path for difference in caught.value.differences] == [place]
            assert caught.value.actual == holder[key]
            holder[key] = before
