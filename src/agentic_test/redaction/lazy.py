"""Make a redactor only when one is needed. A replay that matches byte for byte needs none."""

import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING

from agentic_test.redaction import RedactFunction
from agentic_test.wire.messages import Request

if TYPE_CHECKING:
    from agentic_test.redaction.redactor import Redactor


class LazyRedactor:
    """Call it for a redactor that knows the credentials of everything noted so far."""

    def __init__(self, redact: RedactFunction | None) -> None:
        self._redact = redact
        self._redactor: Redactor | None = None
        self._requests: list[Request] = []
        self._lock = threading.RLock()

    def note(self, request: Request) -> None:
        """Keep this request's credentials out of everything that is stored or shown."""
        self._requests.append(request.without_body())

    def learn(self, secrets: Iterable[str]) -> None:
        """The same for values that are known to be secret."""
        self().secrets.learn(secrets)

    def __call__(self) -> "Redactor":
        with self._lock:
            if self._redactor is None:
                from agentic_test.redaction.redactor import Redactor

                self._redactor = Redactor(self._redact)
            if count := len(self._requests):
                self._redactor.secrets.learn_from(*self._requests[:count])
                del self._requests[:count]
            return self._redactor
