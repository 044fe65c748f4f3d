"""`cassette_function`: record a model that runs in this process."""

import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar, Unpack, cast

from agentic_test.api.bound import BINDING_ATTRIBUTE, Binding
from agentic_test.api.cassette import StrPath
from agentic_test.cassette.call_log import CallRecord
from agentic_test.cassette.guard import LiveCallGuard
from agentic_test.cassette.interactions import FunctionCall, Invocation
from agentic_test.cassette.options import Arguments
from agentic_test.errors import CassetteError
from agentic_test.tools.checked_values import ResultCheck, store_checked
from agentic_test.tools.typed_values import NotRebuiltError, UnstorableError, rebuild
from agentic_test.tools.untyped_values import Untyped
from agentic_test.wire import scope
from agentic_test.wire.bodies import JsonBody
from agentic_test.wire.calls import purpose

F = TypeVar("F", bound=Callable[..., Any])


async def _as_awaitable(value: Any) -> Any:
    return value


class _RecordedFunction:
    """Stands in for a function, which it makes only when a call has to go live."""

    def __init__(self, binding: Binding, make_function: Callable[[], Callable[..., Any]]) -> None:
        self._binding, self._recorder = binding, binding.recorder
        self._make_function = make_function
        self._function: Callable[..., Any] | None = None
        self._lock = threading.Lock()
        self._results = ResultCheck(self._recorder)
        setattr(self, BINDING_ATTRIBUTE, lambda: binding)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._recorder.closed:
            raise self._binding.closed_error()
        with self._failing_the_cassette():
            by_position = {str(position): value for position, value in enumerate(args)}
            given = Untyped(exact=True).convert(by_position | kwargs)
            request = Invocation("function", JsonBody(given))
            call = self._recorder.begin(request, purpose.get())
            if isinstance(recording := call.recording, FunctionCall):
                value = rebuild(recording.result)
                return _as_awaitable(value) if recording.awaited else value
            self._results.refuse_printed(given)

        def record(result: Any, *, awaited: bool) -> Any:
            check = partial(self._results.check, "cassette_function")
            stored = store_checked(result, self._recorder.redactor, check)
            call.complete(FunctionCall(request, stored, awaited))
            return result

        async def record_awaited(result: Awaitable[Any]) -> Any:
            with self._running_live(call):
                return record(await result, awaited=True)

        with self._running_live(call):
            result = self._live_function()(*args, **kwargs)
            if inspect.isawaitable(result):
                return record_awaited(result)
            return record(result, awaited=False)

    def _live_function(self) -> Callable[..., Any]:
        with self._lock:
            if self._function is None:
                self._function = self._make_function()
            return self._function

    @contextmanager
    def _failing_the_cassette(self) -> Iterator[None]:
        try:
            yield
        except UnstorableError as kind:
            problem = (
                f"cassette_function cannot store this {kind}. It takes JSON values, dataclasses "
                "and pydantic models; convert the value inside the function."
            )
            raise self._recorder.fail(CassetteError(problem)) from None
        except NotRebuiltError as error:
            problem = (
                f"The result in {self._recorder.name} cannot be replayed: {error}. To record it "
                f"again: {self._recorder.wording.record_command()}"
            )
            raise self._recorder.fail(CassetteError(problem)) from None
        except CassetteError as error:
            self._recorder.fail(error)
            raise

    @contextmanager
    def _running_live(self, call: CallRecord) -> Iterator[None]:
        # Replay will not make the function's own HTTP calls, so no cassette may record them.
        recorder = self._recorder
        guard = LiveCallGuard(recorder.options, recorder.redactor.note)
        with (
            call.progress.noting_failure(),
            self._failing_the_cassette(),
            scope.using((*scope.inherited(), guard)),
        ):
            yield


def cassette_function(path: StrPath, live: Callable[[], F], **arguments: Unpack[Arguments]) -> F:
    """Record and replay the calls of the function that `live` returns. Replay never calls `live`.

    The function may be sync or async. It takes and returns JSON-like values or pydantic models.
    """
    return cast(F, _RecordedFunction(Binding(path, arguments), live))
