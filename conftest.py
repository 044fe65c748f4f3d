"""Keeps the tests and the examples on this machine."""

import os

from hypothesis import HealthCheck, settings
from support.environment import OFFLINE, base_urls

pytest_plugins = ["pytester"]

# Nothing listens on port 9, so a call that escaped its cassette would fail here.
for name, value in (OFFLINE | base_urls("http://127.0.0.1:9")).items():
    os.environ.setdefault(name, value)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=int(os.environ.get("HYPOTHESIS_EXAMPLES", "100")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
