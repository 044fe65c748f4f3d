import asyncio
import json
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field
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


class Query(BaseModel):
    asked_at: datetime = Field(alias="askedAt")
    limit: int = Field(default_factory=lambda: 3)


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
    model = cassette_function("odd.json", live=lambda: iter)
    with pytest.raises(CassetteError, match="cannot store this list_iterator"):
        model([1])
    with pytest.raises(CassetteError, match="cannot store this object"):
        model(object())


def test_its_own_http_calls_are_not_recorded_again_by_a_block_around_it(server, path):
    for _ in range(2):
        with use_cassette(path) as block:
            model = cassette_function("function.json", live=lambda: lambda text: say(server, text))
            assert (model("inner"), say(server, "outer")) == ("You said: inner", "You said: outer")
            cassette_of(model).close()
            block.verify_exhausted()
    assert (len(server.requests), load_trace(path).steps) == (2, 1)


def test_it_stores_whatever_a_tool_may_return(path):
    value = {"price": Decimal("1.10"), "tags": {"a"}, 7: b"\xff", "$type": datetime.now(UTC)}
    for live in (lambda: lambda day: value, never):
        model = cassette_function(path, live=live)
        assert model(datetime(2024, 1, 2, tzinfo=UTC)) == value
        cassette_of(model).close()


@pytest.mark.parametrize("version", [1, 2])
def test_the_arguments_and_results_of_an_older_file_keep_their_meaning(version, path):
    given = {"0": {"askedAt": "2024-01-02T00:00:00Z", "limit": 3}, "span": [0, 1]}
    result = [
        {"$model": f"{__name__}:Label", "fields": {"name": "a", "score": 1}},
        {"$dict": {"$model": {"$tuple": [1]}}},
        {"$type": "tuple", "$value": [{"$base64": "AA=="}]},
    ]
    exchange = {
        "request": {"dialect": "provider", "method": "CALL", "url": "function", "json": given},
        "response": {
            "status": 200,
            "headers": {"content-type": "application/json"},
            "json": result,
        },
    }
    top = {"format": "agentic-test cassette", "version": version, "exchanges": [exchange]}
    path.write_text(json.dumps(top))
    model = cassette_function(path, live=never)
    answer = model(Query(askedAt=datetime(2024, 1, 2, tzinfo=UTC)), span=(0, 1))
    assert answer == [Label(name="a", score=1), {"$model": (1,)}, result[2]]
    cassette_of(model).close()
