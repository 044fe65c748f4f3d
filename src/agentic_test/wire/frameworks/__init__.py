"""Hook each framework's dispatch of tools, so that a tool is found by the name that the model uses.

Each module has a `patches(module)` function, as the adapters do.
"""

import importlib
from types import ModuleType

from agentic_test.patching import Patch, Patcher, PatchFactory


def _hooks(name: str) -> PatchFactory:
    def patches(library: ModuleType) -> list[Patch]:
        return list(importlib.import_module(f"{__name__}.{name}").patches(library))

    return patches


TOOL_HOOKS = Patcher(
    on_import={
        "pydantic_ai.toolsets.combined": _hooks("pydantic_ai"),
        "pydantic_ai.toolsets.function": _hooks("pydantic_ai"),
        "pydantic_ai._output": _hooks("pydantic_ai"),
        "langchain_core.tools.base": _hooks("langchain"),
        "langgraph.pregel.main": _hooks("langchain"),
        "agents.tool": _hooks("openai_agents"),
        "agents.agent": _hooks("openai_agents"),
        "mcp.client.session": _hooks("mcp"),
    }
)
