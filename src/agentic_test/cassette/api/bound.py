"""Cassettes that belong to one object and that no block closes."""

import atexit
import sys

from agentic_test import run_stats
from agentic_test.cassette.cassette import Cassette, StrPath
from agentic_test.cassette.options import Arguments, resolve_options
from agentic_test.errors import CassetteError

# Where a model's class, or a function, keeps the function that gives its cassette.
ATTRIBUTE = "_agentic_test_cassette"


def open_bound(path: StrPath, arguments: Arguments) -> Cassette:
    cassette = Cassette(path, resolve_options(arguments), ambient=False)
    run_stats.unclosed.append(cassette)
    return cassette


def closed_error(cassette: Cassette) -> CassetteError:
    return CassetteError(
        f"The cassette {cassette._recorder.name} is closed, so its model cannot be called. "
        "Make the model inside the test that uses it, or in a fixture that lives as long."
    )


def cassette_of(model: object) -> Cassette:
    """The cassette behind what `cassette_model` or `cassette_function` returned."""
    cassette = getattr(model, ATTRIBUTE, lambda: None)()
    if not isinstance(cassette, Cassette):
        raise CassetteError(
            f"This {type(model).__name__} did not come from cassette_model or cassette_function."
        )
    return cassette


@atexit.register
def _close_at_exit() -> None:
    crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for cassette in list(run_stats.unclosed):
        try:
            cassette._finish(clean=not crashed, quiet=crashed)
        except CassetteError as error:  # An exit handler cannot change the exit status.
            print(f"{type(error).__name__}: {error}", file=sys.stderr)
