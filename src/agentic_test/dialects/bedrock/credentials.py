"""Let botocore make and sign a model call during replay, with no credentials and no region.

Placeholders in the environment would outrank a profile or a role, and boto3's default session would
keep them for good. So a session hands out credentials that are chosen anew for each signature.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

from agentic_test.dialects.bedrock.provider import fallback_region
from agentic_test.patching import AttributePatch, Patch
from agentic_test.wire.callers import is_in, sending_module
from agentic_test.wire.scope import is_answered_here

_MODEL_SERVICES = ("bedrock", "sagemaker")
# These libraries sign their model calls themselves.
_MODEL_LIBRARIES = ("anthropic", "openai", "litellm", "cohere")

# Returns the placeholder for a variable's name during replay, and otherwise None.
Placeholder = Callable[[str], str | None]

_signing_for: ContextVar[str] = ContextVar("agentic_test_aws_service", default="")


class _Credentials:
    """Placeholders for a model call in replay. For anything else, the session's credentials."""

    method = "agentic-test"

    def __init__(self, load: Callable[[], Any], placeholder: Placeholder) -> None:
        self._load, self._placeholder = load, placeholder

    def _placeholders(self) -> Any:
        from botocore.credentials import ReadOnlyCredentials

        key, secret = map(self._placeholder, ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"))
        return key and ReadOnlyCredentials(key, secret, None)

    def _for_a_model_in_replay(self) -> Any:
        if service := _signing_for.get():
            for_a_model = service in _MODEL_SERVICES
        else:
            for_a_model = is_in(sending_module(("botocore", "boto3")), _MODEL_LIBRARIES)
        # A run that replays may still have a live test, and one trial may record beside another.
        return for_a_model and is_answered_here() and self._placeholders()

    def _unless_refused(self) -> AbstractContextManager[None]:
        """A replay refuses to fetch the credentials of a role, or of single sign-on."""
        from botocore.exceptions import ClientError, CredentialRetrievalError

        if is_answered_here():
            return suppress(ClientError, CredentialRetrievalError)
        return nullcontext()

    def _for_want_of_real_ones(self) -> Any:
        from botocore.exceptions import NoCredentialsError

        if placeholders := self._placeholders():
            return placeholders  # `include=` may replay this service too.
        raise NoCredentialsError

    def get_frozen_credentials(self) -> Any:
        if placeholders := self._for_a_model_in_replay():
            return placeholders
        with self._unless_refused():
            if real := self._load():
                return real.get_frozen_credentials()
        return self._for_want_of_real_ones()

    def get_deferred_property(self, name: str) -> Callable[[], Any]:
        return lambda: getattr(self._load(), name, None)

    def __getattr__(self, name: str) -> Any:
        if name in ("access_key", "secret_key", "token", "account_id"):
            return getattr(self.get_frozen_credentials(), name, None)
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._load(), name)


class _AsyncCredentials(_Credentials):
    """The same for aiobotocore."""

    async def get_frozen_credentials(self) -> Any:
        if placeholders := self._for_a_model_in_replay():
            return placeholders
        with self._unless_refused():
            if real := await self._load():
                return await real.get_frozen_credentials()
        return self._for_want_of_real_ones()

    async def get_account_id(self) -> Any:
        real = await self._load()
        return await real.get_account_id() if real else None


def _wrap_get_credentials(placeholder: Placeholder, get: Callable[[Any], Any]) -> Any:
    def wrapper(session: Any) -> Any:
        replaying = placeholder("AWS_ACCESS_KEY_ID")
        return _Credentials(partial(get, session), placeholder) if replaying else get(session)

    async def async_wrapper(session: Any) -> Any:
        if placeholder("AWS_ACCESS_KEY_ID"):
            return _AsyncCredentials(partial(get, session), placeholder)
        return await get(session)

    return async_wrapper if inspect.iscoroutinefunction(get) else wrapper


def _wrap_get_config_variable(placeholder: Placeholder, get: Callable[..., Any]) -> Any:
    def wrapper(session: Any, logical_name: str, *args: Any, **kwargs: Any) -> Any:
        value = get(session, logical_name, *args, **kwargs)
        if logical_name == "region" and not value and placeholder("AWS_DEFAULT_REGION"):
            return fallback_region()
        return value

    return wrapper


def _wrap_sign(sign: Callable[..., Any]) -> Any:
    def wrapper(signer: Any, *args: Any, **kwargs: Any) -> Any:
        token = _signing_for.set(signer.signing_name)
        try:
            return sign(signer, *args, **kwargs)
        finally:
            _signing_for.reset(token)

    async def async_wrapper(signer: Any, *args: Any, **kwargs: Any) -> Any:
        token = _signing_for.set(signer.signing_name)
        try:
            return await sign(signer, *args, **kwargs)
        finally:
            _signing_for.reset(token)

    return async_wrapper if inspect.iscoroutinefunction(sign) else wrapper


def patches(module: ModuleType, placeholder: Placeholder) -> list[Patch]:
    """The patches for the `session` or `signers` module of botocore or aiobotocore."""
    prefix = "Aio" if module.__name__.startswith("aio") else ""
    if module.__name__.endswith(".signers"):
        return [AttributePatch(getattr(module, f"{prefix}RequestSigner"), "sign", _wrap_sign)]
    session = getattr(module, f"{prefix}Session")
    wraps: dict[str, Any] = {"get_credentials": _wrap_get_credentials}
    if not prefix:  # aiobotocore inherits it.
        wraps["get_config_variable"] = _wrap_get_config_variable
    return [
        AttributePatch(session, name, partial(wrap, placeholder)) for name, wrap in wraps.items()
    ]
