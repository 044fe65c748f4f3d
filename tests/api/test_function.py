import asyncio

import pytest
from pydantic import BaseModel
from support.calls import say

from agentic_test import (
    CassetteError,
    CassetteMismatchError,
    cassette_function,
    cassette_of,
    load_trace,
    use_cassette,
)


class Label(BaseModel):
    name: str
    score: float


def never():
    raise AssertionError("replay built the model")


def classify(text, *, examples=()):
    return {"labels": [Label(name=text, score=0.5)], "span": (0, 1), "$model": len(examples)}


async def classify_async(text, **options):
    return classify(text, **options)


@pytest.mark.parametrize("function", [classify, classify_async])
def test_replay_gives_equal_values_without_building_the_model(function, path):
    examples = [Label(name="a", score=1)]
    for live in (lambda: function, never):
        model = cassette_function(path, live=live)
        result = model("refund", examples=examples)
        result = asyncio.run(result) if function is classify_async else result
        assert result == classify("refund", examples=examples)
        cassette_of(model).verify_exhausted()
        cassette_of(model).close()
    model = cassette_function(path, live=never)
    with pytest.raises(CassetteMismatchError, match=r"\$\.examples\[0\]\.name"):
        model("refund", examples=[Label(name="b", score=1)])


def test_every_field_is_redacted_and_an_odd_value_is_refused(path):
    model = cassette_function(path, live=lambda: dict, redact=lambda t: t.replace("ann", "*"))
    assert model(id="ann", name="ann") == {"id": "ann", "name": "ann"}
    cassette_of(model).close()
    assert "ann" not in path.read_text()
    model = cassette_function("odd.json", live=lambda: set)
    with pytest.raises(CassetteError, match="cannot store this set"):
        model([1])


def test_its_own_http_calls_are_not_recorded_again_by_a_block_around_it(server, path):
    for _ in range(2):
        with use_cassette(path) as block:
            model = cassette_function("function.json", live=lambda: lambda text: say(server, text))
            assert (model("inner"), say(server, "outer")) == ("You said: inner", "You said: outer")
            cassette_of(model).close()
            block.verify_exhausted()
    assert (len(server.requests), load_trace(path).steps) == (2, 1)
