"""Recognise the requests with which a provider's SDK gets an access token.

Such a request and its response hold nothing but credentials, so they are never stored.
"""

from agentic_test.dialects.providers import known_providers
from agentic_test.wire.bodies import RequestBody
from agentic_test.wire.callers import is_in, sending_module


def is_oauth_grant(body: RequestBody) -> bool:
    """Whether a request's body asks an OAuth server for a token."""
    return isinstance(body.fields.get("grant_type"), str)


def asks_for_token(method: str, path: str, body: RequestBody) -> bool:
    """Whether a request asks for an access token, for whichever service."""
    if known_providers().matches("token_path_pattern", path):
        return True
    return method == "POST" and is_oauth_grant(body)


def made_for_an_sdk() -> bool:
    """Whether a provider's SDK makes the current request, directly or through a login library.

    A tool may use the same library to log in to a database, and its token must stay real.
    """
    providers = known_providers()
    caller = sending_module(skipping=providers.login_packages)
    return is_in(caller, providers.sdk_packages + providers.login_user_packages)
