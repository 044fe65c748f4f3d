"""Support for vcrpy: our matcher for projects that stay on it, and tests that are marked `vcr`."""

from typing import Any, Unpack

from agentic_test.cassette.interactions import RecordedRequest
from agentic_test.cassette.matching.keys import Matcher
from agentic_test.cassette.options import Arguments, resolve_options
from agentic_test.cassette.storage.vcr_reader import request_of
from agentic_test.dialects.routing import route_of
from agentic_test.redaction.redactor import Redactor

__all__ = ["register"]

NAME = "agentic_test"


def register(vcr: Any, **arguments: Unpack[Arguments]) -> Any:
    """Add the matcher "agentic_test" to a `vcr.VCR`, and to its `match_on`.

    It takes `mask=` and `ignore=`. It leaves requests that are not model calls to other matchers.
    """
    options = resolve_options(arguments)

    def agentic_test(actual: Any, recorded: Any) -> None:
        redactor, matcher = Redactor(options.redact), Matcher(options)
        requests = [request_of(recorded), request_of(actual)]
        routes = [route_of(request) for request in requests]
        if not any(routes):
            return
        for request in requests:
            redactor.secrets.learn_from(request)
        redacted = [one.redacted(redactor) for one in map(RecordedRequest.of, requests, routes)]
        if len(set(map(matcher.key_of_meaning, redacted))) > 1:
            from agentic_test.cassette.mismatch.explanation import Side, explain

            old, new = (Side(request, matcher.key(request)) for request in redacted)
            # vcrpy shows the message of a matcher's AssertionError.
            raise AssertionError(str(explain(matcher, old, new, name="this recording", notes=())))

    instance = getattr(vcr, "default_vcr", vcr)
    instance.register_matcher(NAME, agentic_test)
    if NAME not in instance.match_on:
        instance.match_on = (*instance.match_on, NAME)
    return vcr
