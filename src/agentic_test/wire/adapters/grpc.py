"""The adapter for grpcio. Its sockets are in C, so channels and calls are offered instead.

We cannot answer a gRPC call, so the handlers only refuse or report it.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from agentic_test.patching import AttributePatch, Patch
from agentic_test.wire import scope
from agentic_test.wire.messages import Request

_KINDS = ("UnaryUnary", "UnaryStream", "StreamUnary", "StreamStream")
# The target of each async channel that was made in a block, by the id of its C channel. Its calls
# do not know the target.
_targets: dict[int, str] = {}


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _offer(target: str, method: str = "") -> None:
    if target.startswith("unix"):
        target = "localhost"
    address = target.rpartition("/")[2].removeprefix("dns:").removeprefix("ipv4:")
    request = Request("POST", f"grpc://{address.removeprefix('ipv6:')}{method}", {})
    request.protocol, request.unrecordable = "gRPC", "grpc"
    if call := scope.start_call(request):
        call.dispatch()


def _wrap_channel(init: Callable[..., None]) -> Callable[..., None]:
    def wrapper(channel: Any, target: Any, *args: Any, **kwargs: Any) -> None:
        _offer(_text(target))
        init(channel, target, *args, **kwargs)
        _targets[id(getattr(channel, "_channel", channel))] = _text(target)

    return wrapper


def _wrap_call(invoke: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(method: Any, *args: Any, **kwargs: Any) -> Any:
        known = _targets.get(id(getattr(method, "_channel", None)), "localhost")
        _offer(_text(getattr(method, "_target", known)), _text(getattr(method, "_method", "")))
        return invoke(method, *args, **kwargs)

    return wrapper


def patches(module: ModuleType) -> list[Patch]:
    """The patches for `grpc._channel` or `grpc.aio._channel`."""
    names = [f"{prefix}{kind}MultiCallable" for prefix in ("", "_") for kind in _KINDS]
    callables = [getattr(module, name) for name in names if hasattr(module, name)]
    return [
        AttributePatch(module.Channel, "__init__", _wrap_channel),
        *(
            AttributePatch(owner, name, _wrap_call)
            for owner in callables
            for name in ("__call__", "with_call", "future")
            if name in vars(owner)
        ),
    ]
