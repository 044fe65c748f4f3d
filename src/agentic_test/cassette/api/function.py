"""`cassette_function`: a model that runs in this process."""

import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, Unpack, cast

from agentic_test.cassette import guard
from agentic_test.cassette.api.bound import ATTRIBUTE, closed_error, open_bound
from agentic_test.cassette.api.values import from_json, to_json
from agentic_test.cassette.cassette import Cassette, StrPath
from agentic_test.cassette.options import Arguments
from agentic_test.errors import CassetteError
from agentic_test.wire import scope
from agentic_test.wire.bodies import Body
from agentic_test.wire.calls import purpose
from agentic_test.wire.collector import ResponseCollector
from agentic_test.wire.messages import Response

F = TypeVar("F", bound=Callable[..., Any])

# Replay never sees the function, so the recording says whether its result is to be awaited.
_AWAITED = "application/json; awaited"


async def _ready(value: Any) -> Any:
    return value


class _Function:
    def __init__(self, cassette: Cassette, live: Callable[[], Callable[..., Any]]) -> None:
        self._cassette, self._recorder, self._live = cassette, cassette._recorder, live
        self._model: Callable[..., Any] | None = None
        self._lock = threading.Lock()
        setattr(self, ATTRIBUTE, lambda: cassette)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._cassette.closed:
            raise closed_error(self._cassette)
        with self._noting():
            given = {str(position): value for position, value in enumerate(args)}
            arguments = to_json(given | kwargs, typed=False)
            collector = self._recorder.play_function("function", arguments, purpose.get())
            if recorded := collector.response:
                value = from_json(recorded.body.value)
                awaited = recorded.headers.get("content-type") == _AWAITED
                return _ready(value) if awaited else value
        with self._running(collector):
            with self._lock:
                model = self._model = self._live() if self._model is None else self._model
            result = model(*args, **kwargs)
            if inspect.isawaitable(result):
                return self._await(result, collector)
            return self._keep(result, collector, "application/json")

    async def _await(self, result: Awaitable[Any], collector: ResponseCollector) -> Any:
        with self._running(collector):
            return self._keep(await result, collector, _AWAITED)

    def _keep(self, result: Any, collector: ResponseCollector, content_type: str) -> Any:
        body = Body("json", to_json(result, typed=True))
        collector.settle(Response(200, {"content-type": content_type}, body))
        return result

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except CassetteError as error:
            self._recorder.note(error)
            raise

    @contextmanager
    def _running(self, collector: ResponseCollector) -> Iterator[None]:
        # Replay will not make the function's own HTTP calls, so nobody is to record them.
        inside = guard.LiveCalls(self._recorder.options.resolved_mode, self._recorder.learn_from)
        with collector.noting_failure(), self._noting(), scope.using((*scope.inherited(), inside)):
            yield


def cassette_function(path: StrPath, live: Callable[[], F], **arguments: Unpack[Arguments]) -> F:
    """The function that `live` makes, on a cassette. Replay never calls `live`.

    The function, sync or async, takes and returns JSON-like values or pydantic models.
    """
    return cast(F, _Function(open_bound(path, arguments), live))
