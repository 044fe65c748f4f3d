"""Make LLM agents testable: cassettes, traces and evals.

`__init__.pyi` lists the public names, and each is imported on first use. pytest imports this
package in every run, and a test that only uses a cassette should not wait for pydantic.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
