"""`cassette_model`: the calls of one SDK client or framework model.

The object's identity cannot say whose a request is: two models may share one HTTP client, and
`with_options()` makes a new object. So the object gets a subclass whose sending methods run under
its cassette. Copies keep the class, and so the cassette.
"""

import functools
import inspect
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from typing import Any, TypeVar, Unpack

from agentic_test.cassette.api.bound import ATTRIBUTE, closed_error, open_bound
from agentic_test.cassette.cassette import Cassette, StrPath
from agentic_test.cassette.options import Arguments
from agentic_test.errors import CassetteError
from agentic_test.wire import scope

T = TypeVar("T")
Under = Callable[[], AbstractContextManager[None]]

# Each group is the methods through which one kind of object sends all of its requests.
_SENDERS = (
    ("_generate", "_agenerate", "_stream", "_astream", "_stream_chat_model_events"),  # LangChain
    ("embed_query", "embed_documents", "aembed_query", "aembed_documents"),  # LangChain
    ("request_stream", "request", "count_tokens", "compact_messages"),  # pydantic-ai
    ("stream_response", "get_response"),  # openai-agents
    ("_make_api_call",),  # boto3
    ("async_request", "request", "request_streamed", "async_request_streamed"),  # google-genai
    ("_transport_for_url", "send"),  # httpx, which the other SDKs hold
    ("get_api_list", "request"),  # openai, anthropic, groq
)
_SEARCH_DEPTH = 4


async def _awaited(result: Awaitable[Any], under: Under) -> Any:
    with under():
        value = await result
    return _kept_under(value, under)


def _iterated(items: Any, under: Under) -> Iterator[Any]:
    try:
        while True:
            with under():  # Not across the yield: the reader's own calls are not this model's.
                item = next(items, items)
            if item is items:
                return
            yield item
    finally:
        items.close()


async def _async_iterated(items: Any, under: Under) -> AsyncIterator[Any]:
    try:
        while True:
            with under():
                item = await anext(items, items)
            if item is items:
                return
            yield item
    finally:
        await items.aclose()


class _Entered:
    def __init__(self, manager: AbstractAsyncContextManager[Any], under: Under) -> None:
        self._manager, self._under = manager, under

    async def __aenter__(self) -> Any:
        with self._under():
            return await self._manager.__aenter__()

    async def __aexit__(self, *details: Any) -> Any:
        return await self._manager.__aexit__(*details)


def _kept_under(result: Any, under: Under) -> Any:
    """What a method returns may send its request only when it is awaited, read or entered."""
    if inspect.iscoroutine(result):
        return _awaited(result, under)
    if inspect.isgenerator(result):
        return _iterated(result, under)
    if inspect.isasyncgen(result):
        return _async_iterated(result, under)
    if type(result).__name__ == "_AsyncGeneratorContextManager":
        return _Entered(result, under)
    return result


def _sending(method: Callable[..., Any], cassette: Cassette) -> Callable[..., Any]:
    def under() -> AbstractContextManager[None]:
        if not cassette.closed:
            return scope.using((*scope.inherited(), cassette._recorder))
        if any(handler.layer >= scope.Layer.FAKE for handler in scope.owners()[0]):
            return nullcontext()
        raise closed_error(cassette)

    def plain(*args: Any, **kwargs: Any) -> Any:
        with under():
            return _kept_under(method(*args, **kwargs), under)

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        return await _awaited(method(*args, **kwargs), under)

    return functools.wraps(method)(awaiting if inspect.iscoroutinefunction(method) else plain)


def _original_class(holder: object) -> type:
    kind = type(holder)
    return kind.__base__ or kind if ATTRIBUTE in vars(kind) else kind


def _senders(kind: type) -> list[str]:
    """The first name of a group tells whether it fits. That name may be no sender itself."""
    group = next((names for names in _SENDERS if hasattr(kind, names[0])), ())
    return [
        name
        for name in group
        if name not in ("_transport_for_url", "get_api_list")
        and inspect.isfunction(inspect.getattr_static(kind, name, None))
        # LangChain takes an override of these to mean that the model can stream.
        and not getattr(kind, name).__qualname__.startswith(("BaseChatModel.", "BaseLLM."))
    ]


def _holders(model: object) -> list[object]:
    """The objects nearest to `model`, on each way in, that send requests."""
    found, level, seen = [], [model], {id(model)}
    for _ in range(_SEARCH_DEPTH):
        inner: list[object] = []
        for holder in level:
            if _senders(_original_class(holder)):
                found.append(holder)
            elif not isinstance(holder, type | types.ModuleType):
                inner += getattr(holder, "__dict__", {}).values()
        level = [value for value in inner if id(value) not in seen]
        seen.update(map(id, level))
    return found


def _bind(holder: object, cassette: Cassette) -> None:
    earlier = vars(type(holder)).get(ATTRIBUTE)
    if earlier and not earlier().closed and earlier() is not cassette:
        raise CassetteError(
            f"This {type(holder).__name__} already belongs to {earlier()._recorder.name}. "
            "Have live= make a new client each time."
        )
    kind = _original_class(holder)
    members: dict[str, Any] = {n: _sending(getattr(kind, n), cassette) for n in _senders(kind)}
    members |= {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__slots__": ()}
    # A function, because pydantic would turn any other value into a field of each instance.
    members[ATTRIBUTE] = lambda *_: cassette
    subclass = types.new_class(kind.__name__, (kind,), exec_body=lambda body: body.update(members))
    object.__setattr__(holder, "__class__", subclass)


def cassette_model(path: StrPath, live: Callable[[], T], **arguments: Unpack[Arguments]) -> T:
    """The client or model that `live` makes, with its calls, and only its, on a cassette.

    `live` runs in replay too, with placeholder keys. The cassette is saved when the pytest test
    ends, on `cassette_of(model).close()`, or at exit.
    """
    if not callable(live) or (not inspect.isclass(live) and _senders(type(live))):
        raise TypeError("live= takes a function that makes the client: live=lambda: OpenAI()")
    cassette = open_bound(path, arguments)
    try:
        model = live()
        if not (holders := _holders(model)):
            raise CassetteError(
                f"Cannot tell which requests a {type(model).__name__} sends. Put use_cassette "
                "around its calls, or use cassette_function if it runs in this process."
            )
        for holder in {id(holder): holder for holder in (model, *holders)}.values():
            _bind(holder, cassette)
    except BaseException:
        cassette._finish(clean=False, quiet=True)
        raise
    return model
