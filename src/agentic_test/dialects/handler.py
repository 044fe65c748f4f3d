"""The base class of the handlers that deal with model calls."""

from functools import cache
from typing import cast

from agentic_test.dialects.providers import known_providers
from agentic_test.dialects.routing import may_be_model_call
from agentic_test.errors import AgenticTestError
from agentic_test.wire.calls import Handler
from agentic_test.wire.messages import Request


class ModelCallHandler(Handler):
    """Wants the body of every model call, and raises errors that an SDK will not retry."""

    def wants(self, request: Request) -> bool:
        """Whether the request could be a model call."""
        return may_be_model_call(request)

    def error_for_client(self, error: Exception, request: Request) -> Exception:
        """Our error, or a copy that is also the SDK's error if the SDK would wrap and retry it."""
        if not isinstance(error, AgenticTestError):
            return error
        for provider in known_providers().all:
            if sdk_error := provider.sdk_error_class(request.headers, request.data):
                both = _subclass_of_both(cast(type, type(error)), cast(type, sdk_error))
                copy = both(*error.args)
                vars(copy).update(vars(error))
                # Keep the re-raised copy: its traceback shows where the test caught the error.
                error.raised_as = copy
                return copy
        return error


@cache
def _subclass_of_both(ours: type, theirs: type) -> type[AgenticTestError]:
    return type(ours.__name__, (ours, theirs), {"__module__": ours.__module__})
