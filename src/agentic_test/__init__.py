"""Make LLM agents testable: cassettes, traces and evals.

`__init__.pyi` lists the public names, and each is imported on first use. pytest imports this
package in every run, and a test that only uses a cassette should not wait for pydantic.
"""

import lazy_loader

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    value = _load(name)
    # The plugin must start before `pytest.raises` is entered with one of our errors.
    from agentic_test.project.run import current_run

    current_run().note_use()
    return value
