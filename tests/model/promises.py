"""The five promises, and which of them are checked."""

import os

PROMISES = {
    1: "A fresh recording replays, with the verdict that it had live.",
    2: "Replay passes only if the live run would.",
    3: "Replay touches nothing.",
    4: "No secret is written.",
    5: "A good recording survives.",
}
SWITCHED_ON = set(PROMISES)

if chosen := os.environ.get("MODEL_PROMISES"):
    SWITCHED_ON = {int(number) for number in chosen.split(",")}


class BrokenPromise(AssertionError):
    """`rule` is the same for all failures of one check. `outcomes` are the runs to show.

    The scenario fills in its `parts` and `steps`.
    """

    def __init__(self, number, rule, details, outcomes):
        super().__init__(f"Promise {number} is broken: {PROMISES[number]}\n{rule}\n{details}")
        self.rule, self.outcomes = rule, outcomes
        self.parts, self.steps = frozenset(), []


def promise(number, holds, rule, details, *outcomes):
    if number in SWITCHED_ON and not holds:
        raise BrokenPromise(number, rule, details, outcomes)
