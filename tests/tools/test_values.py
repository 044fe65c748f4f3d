"""A tool's result or error keeps its type in the file."""

import enum
import json
import sqlite3
import sys
from collections import Counter, OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Generic, TypeVar
from zoneinfo import ZoneInfo

import httpx
import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import (
    AnyUrl,
    BaseModel,
    Field,
    PrivateAttr,
    RootModel,
    SecretStr,
    ValidationError,
    field_validator,
)

from agentic_test.tools.errors import rebuild_error, store_error
from agentic_test.tools.typed_values import NotRebuiltError, rebuild, store

T = TypeVar("T")
Point = namedtuple("Point", "x y")


class Colour(enum.StrEnum):
    RED = "red"


@dataclass(frozen=True, slots=True)
class Box:
    content: Any


class Page(BaseModel, Generic[T]):
    item: T
    next_page: int = Field(1, alias="nextPage")


class Link(BaseModel):
    url: AnyUrl


def through_a_file(value, write=store, read=rebuild):
    return read(json.loads(json.dumps(write(value), allow_nan=False)))


hashable = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text()
    | st.sampled_from(["$type", "$value", "$base64", Colour.RED, Path("a/b")])
    | st.binary()
    | st.dates()
    | st.times().map(lambda value: value.replace(fold=0))
    | st.timedeltas()
    | st.uuids()
    | st.decimals(allow_nan=False)
    | st.datetimes(datetime(2000, 1, 1), datetime(2030, 1, 1)).map(lambda d: d.replace(fold=0))
)
values = st.recursive(
    hashable | st.frozensets(hashable, max_size=1),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(hashable, inner, max_size=3)
        | st.builds(Box, inner)
        | st.builds(Point, inner, inner)
        | st.builds(Page, item=inner)
    ),
    max_leaves=8,
)


@given(values)
def test_any_value_comes_back_with_its_types(value):
    rebuilt = through_a_file(value)
    assert (rebuilt, repr(rebuilt)) == (value, repr(value))


def test_less_usual_values():
    @dataclass
    class Local:
        count: int

    for value in (
        Local(1),
        Page[int](item=1, nextPage=2),
        Link(url="https://shop.example/"),
        OrderedDict(a=1),
        Counter("aab"),
        datetime(2031, 7, 1, tzinfo=ZoneInfo("Europe/Oslo")),
        numpy.array([[0.5, 1]], "float32"),
    ):
        assert repr(through_a_file(value)) == repr(value)
    assert through_a_file(SecretStr("hunter2")).get_secret_value() == "[REDACTED]"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("this:Anything", "not imported"),
        ("subprocess:Popen", "not a dataclass"),
        ("date", "damaged"),
    ],
)
def test_a_file_imports_and_calls_nothing(name, message):
    with pytest.raises(NotRebuiltError, match=message):
        rebuild({"$type": name, "$value": {"args": "true"}})
    assert "this" not in sys.modules


def test_a_class_that_has_changed_is_named():
    with pytest.raises(NotRebuiltError, match='see its field "content"'):
        rebuild(store(Box(1)) | {"$value": {}})


class Refused(PermissionError):
    def __init__(self, *, connection):
        self.connection = connection

    def __str__(self):
        return f"refused by a {type(self.connection).__name__}"


def raised_by(function, *args):
    with pytest.raises(Exception) as caught:
        function(*args)
    return caught.value


@pytest.mark.parametrize(
    "error",
    [
        KeyError("a"),
        raised_by(open, "/no/such/file"),
        raised_by(json.loads, "{"),
        raised_by(b"\xff".decode),
        raised_by(sqlite3.connect(":memory:").execute, "no"),
        Refused(connection=sqlite3.connect(":memory:")),
    ],
)
def test_an_error_keeps_its_class_and_message(error):
    rebuilt = through_a_file(error, store_error, rebuild_error)
    assert isinstance(rebuilt, type(error))
    assert (type(rebuilt).__name__, str(rebuilt)) == (type(error).__name__, str(error))


def test_an_error_keeps_what_callers_read_from_it():
    request = httpx.Request("GET", "http://127.0.0.1/")
    error = raised_by(httpx.Response(404, json={"a": 1}, request=request).raise_for_status)
    response = through_a_file(error, store_error, rebuild_error).response
    assert (response.status_code, response.json()) == (404, {"a": 1})
    assert through_a_file(raised_by(open, "/no/such"), store_error, rebuild_error).errno == 2


class Order(BaseModel):
    count: int = Field(gt=0)
    note: str
    link: AnyUrl | None = None
    hidden: int = Field(0, exclude=True)
    _seen: int = PrivateAttr(0)

    @field_validator("note")
    @classmethod
    def polite(cls, note):
        if note == "rude":
            raise ValueError("be polite")
        return note


def test_a_validation_error_and_a_group_can_be_caught_and_read():
    invalid = raised_by(Order.model_validate, {"count": 0, "note": "rude"})
    group = ExceptionGroup("both", [invalid, KeyError("a")])
    group.__cause__ = OSError("gone")
    rebuilt = through_a_file(group, store_error, rebuild_error)
    assert [type(error) for error in rebuilt.exceptions] == [ValidationError, KeyError]
    assert (str(rebuilt), repr(rebuilt.__cause__)) == (str(group), "OSError('gone')")
    assert str(rebuilt.exceptions[0]) == str(invalid)


def test_an_error_whose_class_is_gone_has_a_stand_in():
    rebuilt = rebuild_error(store_error(KeyError("a")) | {"$type": "gone:NoSuchOrder"})
    assert isinstance(rebuilt, LookupError)
    assert (type(rebuilt).__name__, str(rebuilt)) == ("NoSuchOrder", "'a'")


@dataclass
class Doubled:
    count: int

    def __post_init__(self):
        self.twice = 2 * self.count


class Basket(dict):
    pass


def test_state_beside_the_fields_is_kept():
    order, basket = Order(count=1, note="a", link="https://shop.example/"), Basket(a=1)
    basket.owner = "Ann"
    assert through_a_file(order) == order
    assert through_a_file(Doubled(2)).twice == 4
    assert through_a_file(defaultdict(list, a=[1]))["b"] == []
    rebuilt = through_a_file(basket)
    assert (type(rebuilt), rebuilt, rebuilt.owner) == (Basket, basket, "Ann")


def test_rows_and_responses_work_as_they_did():
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    row = database.execute('SELECT 1 AS "a"") --", 2 AS b').fetchone()
    assert dict(through_a_file(row)) == {'a") --': 1, "b": 2}
    response = httpx.Response(404, request=httpx.Request("GET", "http://ann:pw@127.0.0.1/a"))
    error = through_a_file(raised_by(response.raise_for_status), store_error, rebuild_error)
    assert error.request.url == "http://127.0.0.1/a"
    assert raised_by(through_a_file(response).raise_for_status).response.status_code == 404


class Awkward(BaseModel):
    cls: str
    a: int = Field(alias="b")
    b: int = Field(alias="c")


class Numbers(RootModel[list[int]]):
    pass


@pytest.mark.parametrize("model", [Awkward(cls="cat", b=1, c=2), Numbers([1])], ids=repr)
def test_a_model_comes_back_whatever_its_fields_are_called(model):
    assert through_a_file(model) == model


class Account(BaseModel):
    name: str
    session: str = Field(exclude=True)
    cookies: dict = Field(exclude=True)
    _seed: str = ""
    _slug: str = ""

    def model_post_init(self, _):
        self._slug = self.name.lower()


def test_what_a_model_keeps_to_itself_is_not_stored():
    account = Account(name="Ann", session="hunter2", cookies={"id": "hunter3"})
    account._seed = "hunter4"
    assert "hunter" not in json.dumps(store(account))
    rebuilt = through_a_file(account)
    assert (rebuilt.session, rebuilt.cookies, rebuilt._slug) == ("[REDACTED]", {}, "ann")


class Price(BaseModel):
    cents: int

    def model_post_init(self, _):
        self.cents *= 100


def test_what_a_model_does_after_its_creation_is_not_done_twice():
    assert through_a_file(Price(cents=2)).cents == 200
