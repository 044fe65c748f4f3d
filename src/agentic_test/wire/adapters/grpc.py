"""The adapter for grpcio. Its sockets are in C, so channels and calls are offered instead.

We cannot answer a gRPC call, so the handlers only refuse or report it, or drop an export.
"""

from functools import partial
from types import ModuleType
from typing import Any

from agentic_test.patching import CallPatch, Original, Patch
from agentic_test.wire import scope
from agentic_test.wire.known_traffic import OTLP_METHOD
from agentic_test.wire.messages import Request
from agentic_test.wire.patch_table import GRPC_CHANNELS, GRPC_METHODS, private_attribute

_private = partial(private_attribute, "grpcio")
# The target of each async channel that was made in a block, by the id of its C channel. Its calls
# do not know the target.
_targets: dict[int, str] = {}


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _offer(target: str, method: str = "", *, can_drop: bool = False) -> bool:
    """Offer a channel or a call to the handlers. True means that it must not be sent."""
    if target.startswith("unix"):
        target = "localhost"
    address = target.rpartition("/")[2].removeprefix("dns:").removeprefix("ipv4:")
    request = Request("POST", f"grpc://{address.removeprefix('ipv6:')}{method}", {})
    request.protocol = "gRPC"
    if not can_drop:
        request.unrecordable = "grpc"
    call = scope.start_call(request)
    return call is not None and call.dispatch() is not None


def _init_channel(init: Original, channel: Any, target: Any, *args: Any, **kwargs: Any) -> None:
    _offer(_text(target))
    init(channel, target, *args, **kwargs)
    _targets[id(_private(channel, "_channel"))] = _text(target)


def _invoke(invoke: Original, method: Any, *args: Any, **kwargs: Any) -> Any:
    known = _targets.get(id(_private(method, "_channel")), "localhost")
    name = _text(_private(method, "_method"))
    is_plain = invoke.__name__ == "__call__" and ".aio." not in type(method).__module__
    can_drop = is_plain and name.startswith(OTLP_METHOD)
    if _offer(_text(getattr(method, "_target", known)), name, can_drop=can_drop):
        parse = _private(method, "_response_deserializer") or bytes
        return parse(b"")  # An empty message says that the export has succeeded.
    return invoke(method, *args, **kwargs)


def patches(module: ModuleType) -> list[Patch]:
    """The patches for the sync and the async channels of grpc."""
    made: list[Patch] = [
        CallPatch(_private(module, path), "__init__", _init_channel) for path in GRPC_CHANNELS
    ]
    for kind in (_private(module, path) for path in GRPC_METHODS):
        names = ["__call__", *(name for name in ("with_call", "future") if name in vars(kind))]
        made += [CallPatch(kind, name, _invoke) for name in names]
    return made
