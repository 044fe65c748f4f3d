"""The base class of the handlers that deal with model calls."""

import warnings
from collections.abc import Mapping
from functools import cache
from typing import NoReturn, cast

from agentic_test.dialects.placeholders import placeholders_for_child
from agentic_test.dialects.providers import known_providers
from agentic_test.dialects.routing import may_be_model_call, route_of
from agentic_test.errors import AgenticTestError, CassetteWarning
from agentic_test.project.settings import find_project
from agentic_test.wire.calls import Handler
from agentic_test.wire.messages import Request


class ModelCallHandler(Handler):
    """Wants the body of every model call, and raises errors that an SDK will not retry."""

    # URL globs that the user has said are not model calls.
    exclude: tuple[str, ...] = ()

    def excludes(self, request: Request) -> bool:
        """Whether `exclude` names the request's URL."""
        return bool(self.exclude) and any(map(request.matches, self.exclude))

    def claims(self, request: Request) -> bool:
        """Whether the request is a model call."""
        return route_of(request) is not None

    def wants(self, request: Request) -> bool:
        """Whether the request could be a model call."""
        return may_be_model_call(request)

    def child_variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """In a replay, placeholders for the keys, so that a child can spend nothing."""
        if not self.replay_only:
            return {}
        return placeholders_for_child(environment, find_project().placeholder_env)

    def error_for_client(self, error: Exception, request: Request) -> Exception:
        """Our error, or a copy that is also the SDK's error if the SDK would wrap and retry it."""
        if not isinstance(error, AgenticTestError):
            return error
        for provider in known_providers().all:
            if sdk_error := provider.sdk_error_class(request.headers, request.data):
                both = _subclass_of_both(cast(type, type(error)), cast(type, sdk_error))
                copy = both(*error.args)
                vars(copy).update(vars(error))
                copy.copy_of = error
                return copy
        return error


def describe_call(request: Request) -> str:
    """A call for a message, such as "a WebSocket call to api.example through websockets"."""
    kind = "model" if request.protocol == "HTTP" else request.protocol
    through = f" through {request.unrecordable}" if request.unrecordable else ""
    return f"a {kind} call to {request.host}{through}"


def refuse_late(request: Request, error: type[AgenticTestError], block: str) -> NoReturn:
    """Refuse a call from a thread or task that has outlived `block`, and warn of it.

    The warning is needed because such a thread often swallows errors, and its block has no verdict
    left to give.
    """
    message = (
        f"A call to {request.host} was refused: its thread or task has outlived {block}. Wait for "
        "background work to end inside the block, the test or the agent."
    )
    warnings.warn(message, CassetteWarning, stacklevel=2)
    raise error(message)


@cache
def _subclass_of_both(ours: type, theirs: type) -> type[AgenticTestError]:
    return type(ours.__name__, (ours, theirs), {"__module__": ours.__module__})
