"""Random projects and steps, with the five promises checked after each step.

    HYPOTHESIS_EXAMPLES=100 pytest tests/model/test_random_stories.py

That is the long search, which also shortens the scenario that fails. `MODEL_SEED` starts another
search, `MODEL_PROMISES=1,2` chooses the promises, and `machine.py` explains `MODEL_WITHOUT`.
"""

import itertools
import os
from random import Random

import pytest
from hypothesis import Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test
from model.machine import WITHOUT, Machine

LONG_SEARCH = "HYPOTHESIS_EXAMPLES" in os.environ
SEED = os.environ.get("MODEL_SEED", "0")


def kind_of(broken):
    """Failures of one kind are likely to be one fault."""
    last = broken.steps[-1]
    return broken.rule, type(last), type(getattr(last, "trouble", None))


@pytest.mark.slow
def test_the_promises_hold(player):
    failures = {}

    def on_failure(broken):
        print(broken, broken.__notes__[0], sep="\n", flush=True)  # With -s, it shows at once.
        failures.setdefault(kind_of(broken), broken)

    numbers = itertools.count()

    @seed(SEED)
    def new_machine():
        return Machine(player, Random(f"{SEED}-{next(numbers)}"), on_failure)

    search = settings(
        max_examples=int(os.environ.get("HYPOTHESIS_EXAMPLES", "3")),
        stateful_step_count=6,
        phases=[Phase.generate],
    )
    run_state_machine_as_test(new_machine, settings=search)

    found = list(failures.values())
    if LONG_SEARCH and "shortening" not in WITHOUT:
        found = [player.shorten(broken) for broken in found]
    if found:
        raise ExceptionGroup("Some promises are broken.", found)
