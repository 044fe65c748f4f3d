"""Remove credentials and private text before anything is stored or shown."""

from collections.abc import Callable

RedactFunction = Callable[[str], str]
