"""The adapter for lm15, DSPy's default engine, which speaks HTTP on its own sockets."""

import dataclasses
import sys
from collections.abc import AsyncIterator, Iterator
from functools import partial
from http.client import responses
from types import ModuleType
from typing import Any

from agentic_test.patching import CallPatch, Original, Patch
from agentic_test.wire.calls import Call, resending, resending_async
from agentic_test.wire.collector import ResponseCollector
from agentic_test.wire.messages import (
    NetworkFault,
    Request,
    lowercase_headers,
    without_transit_headers,
)
from agentic_test.wire.scope import start_call

_FAULTS = {"connect": "ConnectError", "timeout": "ReadTimeout", "broken": "ReadError"}


def _answer(errors: ModuleType, call: Call) -> dict[str, Any] | None:
    """The arguments for a response, if a handler answers the call."""

    def error(fault: NetworkFault) -> Any:
        return getattr(errors, _FAULTS[fault.kind])(str(fault))

    if (stub := call.dispatch(error)) is None:
        return None
    (headers, data), status = stub.to_wire(), stub.response.status
    head = {"status": status, "reason": responses.get(status, ""), "http_version": "HTTP/1.1"}
    return head | {"headers": list(headers.items()), "chunks": stub.chunks(data, error)}


def _start(request: Any) -> Call | None:
    ours = Request(request.method, request.url, lowercase_headers(request.headers), request.body)
    ours.headers.setdefault("content-length", str(len(request.body)))
    ours.can_change = True
    return start_call(ours)


def _to_send(request: Any, call: Call) -> Any:
    if not call.is_changed:
        return request
    headers = without_transit_headers(request.headers)
    return dataclasses.replace(
        request, url=call.request.url, body=call.request.data, headers=headers
    )


async def _drain(response: Any) -> None:
    _ = [chunk async for chunk in response]
    await response.aclose()


def _begin(collector: ResponseCollector, real: Any) -> dict[str, Any]:
    collector.begin(real.status, lowercase_headers(without_transit_headers(real.headers)))
    return {name: getattr(real, name) for name in ("status", "reason", "headers", "http_version")}


def _stream(types: Any, errors: Any, stream: Original, transport: Any, request: Any) -> Any:
    def send_once(call: Call | None) -> Any:
        if call is None:
            return stream(transport, request)
        if stub := _answer(errors, call):
            return types.TransportResponse(**stub, release=lambda _: None)
        with call.sending():
            real = stream(transport, _to_send(request, call))
        if (collector := call.collector) is None:
            return real

        def release(_: bool) -> None:
            collector.end("abandoned")
            real.close()

        return types.TransportResponse(
            **_begin(collector, real), chunks=collector.copying(real), release=release
        )

    return resending(partial(_start, request), send_once, lambda real: (list(real), real.close()))


async def _as_async(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    for chunk in chunks:
        yield chunk


async def _nothing_to_release(_: bool) -> None:
    return None


async def _stream_async(
    types: Any, errors: Any, stream: Original, transport: Any, request: Any
) -> Any:
    async def send_once(call: Call | None) -> Any:
        if call is None:
            return await stream(transport, request)
        if stub := _answer(errors, call):
            stub["chunks"] = _as_async(stub["chunks"])
            return types.AsyncTransportResponse(**stub, release=_nothing_to_release)
        with call.sending():
            real = await stream(transport, _to_send(request, call))
        if (collector := call.collector) is None:
            return real

        async def release(_: bool) -> None:
            collector.end("abandoned")
            await real.aclose()

        return types.AsyncTransportResponse(
            **_begin(collector, real), chunks=collector.copying_async(real), release=release
        )

    return await resending_async(partial(_start, request), send_once, _drain)


def patches(module: ModuleType) -> list[Patch]:
    """The patches for `transports._sync` or `transports._async`."""
    package, _, name = module.__name__.rpartition(".")
    types, errors = sys.modules[f"{package}._types"], sys.modules[f"{package}._exceptions"]
    if name == "_sync":
        return [CallPatch(module.StdlibTransport, "stream", partial(_stream, types, errors))]
    stream = partial(_stream_async, types, errors)
    return [CallPatch(module.StdlibAsyncTransport, "_do_stream", stream)]
