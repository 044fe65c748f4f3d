"""Find out whether a tool did anything before it stopped to wait for a person.

Only what is known to be harmless is listed. The project's own functions are followed, and the
watch ends at the first other call.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from types import CodeType, FrameType, ModuleType
from typing import Any

from agentic_test.files import is_installed
from agentic_test.trace.assignments import assigns_before, own_names
from agentic_test.wire import code_watch, garbage
from agentic_test.wire.code_swap import is_stand_in
from agentic_test.wire.listed_tools import function_in, is_standard
from agentic_test.wire.tool_dispatch import NOTHING, ToolUse, current_use, is_pause

_HARMLESS = re.compile(
    r"""
    # The ways to pause, and to read the framework's context.
    langgraph\.(types|errors|config|runtime)\.(?!.*stream_writer).* | pydantic_ai\.exceptions\..*
    | pydantic_ai\._run_context\.RunContext\.(last_attempt|__getattr\w*)
    | strands\.types\.interrupt\..* | workflows\.events\..* | workflows\..*\.wait_for_event
    # Logging, and the ways to make and read values.
    | (logging|structlog|loguru|re|string|textwrap|enum|typing|decimal|math|copy|uuid)\..*
    | _?(frozen_)?importlib\..* | (_py|_)?datetime\..* | _?warnings\.warn
    | json\.(dumps|loads) | pprint\.pformat | dataclasses\.(asdict|astuple|replace|fields)
    | (dataclasses|reprlib)\.\w*recursive_repr\..* | abc\.ABCMeta\.__(instance|subclass)check__
    | pydantic\.main\.BaseModel\.(__(init|str|repr|getattr|eq)__|model_(dump|validate|copy)\w*)
    | time\.(time|monotonic|perf_counter|strftime) | os\.getenv | collections\.abc\.Mapping\.get
    | os\._Environ\.__getitem__ | _contextvars\.ContextVar\.get
    | builtins\.(str|bytes|int|float|tuple|frozenset)\..* | builtins\.object\.__new__
    | builtins\.\w*(Exception|Error)\.__init__
    | builtins\.(dict|list|set)\.(get|keys|values|items|copy|index|count|fromkeys|__contains__)
    | builtins\.(abs|all|any|ascii|callable|chr|divmod|format|getattr|hasattr|hash|hex|id
        |isinstance|issubclass|iter|len|locals|max|min|next|ord|pow|repr|round|sorted|sum|vars)
    """,
    re.VERBOSE,
)
# How code calls a framework's tool. That is harmless if the tool then counts by itself.
_CALLS_A_TOOL = re.compile(r".*\.tools?\..*\.(a?invoke|a?run|a?call|__call__)")
# A tool that computes for longer than this is not worth slowing down.
_MAX_EVENTS = 5000


def _name_of(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"


def _name_of_builtin(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    if owner is None or isinstance(owner, ModuleType):
        return f"{function.__module__ or 'builtins'}.{function.__qualname__}"
    kinds = (owner if isinstance(owner, type) else type(owner)).__mro__
    kind = next((one for one in kinds if function.__name__ in vars(one)), kinds[0])
    return f"{kind.__module__}.{kind.__name__}.{function.__name__}"


@lru_cache(maxsize=1024)
def _is_projects(file: str, module: str) -> bool:
    if module.startswith("agentic_test.") or file.startswith("<frozen"):
        return False
    # Generated code, such as a dataclass's, belongs to the module for which it was made.
    if file.startswith("<"):
        file = getattr(sys.modules.get(module), "__file__", None) or file
    return not (is_installed(file) or is_standard(file))


def _home_of(use: ToolUse) -> str:
    """The package of the tool's own code. It may be installed like a library."""
    held = (getattr(use.tool, name, None) for name in ("func", "coroutine", "function", "_run"))
    functions = (function_in(code) for code in (use.function, *held, use.tool) if callable(code))
    module = next((function.__module__ for function in functions if function), None)
    return (module or "").partition(".")[0]


def _may_print_to_a_file(code: CodeType) -> bool:
    names_a_file = any(type(const) is tuple and "file" in const for const in code.co_consts)
    return names_a_file and {"stdout", "stderr"}.isdisjoint(code.co_names)


class _Watch:
    """Follows one call of a tool until it does something that is not known to be harmless."""

    def __init__(self, use: ToolUse) -> None:
        self._use, self._home = use, _home_of(use)
        self._act = ""
        self._events = 0
        self._followed: set[FrameType] = set()
        self._printing: FrameType | None = None
        # The frames through which it has called other tools.
        self._handed_on: dict[FrameType, str] = {}
        # Each frame that has ended or waited, with the place at which it did.
        self._exits: list[tuple[FrameType, int]] = []
        self.while_following = ExitStack()

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == code_watch.LOST:
            self._stop("ran code that we could not follow")
        elif garbage.is_in_collection(frame):
            return
        elif event == "call":
            self._note_call(frame)
        elif frame not in self._followed:
            return
        elif event == "c_call":
            self._note_builtin(frame, argument)
        elif event == "return":
            self._exits.append((frame, frame.f_lasti))
        else:
            self._printing = None
        self._events += frame in self._followed
        if self._events > _MAX_EVENTS:
            self._stop("ran a long computation")

    def _stop(self, act: str) -> None:
        self._act = self._act or act
        code_watch.stop(self)
        self.while_following.close()

    def _is_in_another_tool(self) -> bool:
        use = current_use()
        while use and use is not self._use:
            if use.counts_by_itself:
                return True
            use = use.outer
        return False

    def _note_call(self, frame: FrameType) -> None:
        code, caller = frame.f_code, frame.f_back
        is_direct = caller in self._followed and caller is not self._printing
        module = frame.f_globals.get("__name__") or ""
        if _is_projects(code.co_filename, module) or module.partition(".")[0] == self._home:
            # A stand-in leads to the real code, which is followed unless it is another tool's.
            if not is_stand_in(code) and (
                is_direct or not (self._is_in_another_tool() or _is_logging(caller))
            ):
                if not self._followed:
                    self.while_following.enter_context(garbage.COLLECTIONS.held())
                self._followed.add(frame)
        elif is_direct and not _HARMLESS.fullmatch(name := _name_of(frame)):
            if _CALLS_A_TOOL.fullmatch(name) or is_stand_in(code):
                self._handed_on[frame] = name
            else:
                self._stop(f"called {name}")

    def _note_builtin(self, frame: FrameType, function: Any) -> None:
        if function is print and not _may_print_to_a_file(frame.f_code):
            self._printing = frame
        elif not _HARMLESS.fullmatch(name := _name_of_builtin(function)):
            owner, values = getattr(function, "__self__", None), frame.f_locals
            is_container = type(owner) in (list, dict, set)
            if not (is_container and any(values.get(n) is owner for n in own_names(frame.f_code))):
                self._stop(f"called {name.removeprefix('builtins.')}")

    def verdict(self) -> str:
        """What it did, or NOTHING. It is empty if we did not see the tool's code run."""
        if self._act:
            return self._act
        if len(self._handed_on) > self._use.inner_tools:
            return f"called {' or '.join(dict.fromkeys(self._handed_on.values()))}"
        for frame, place in self._exits:
            if line := assigns_before(frame, place):
                return f"changed a value in line {line} of {_name_of(frame)}"
        return NOTHING if self._followed else ""


def _is_logging(frame: FrameType | None) -> bool:
    """Whether a logger has led here, as it does to a project's own handlers and formatters."""
    while frame and frame.f_globals.get("__name__") != "logging":
        frame = frame.f_back
    return frame is not None


@contextmanager
def watching_for_a_pause(use: ToolUse) -> Iterator[None]:
    """Set `before_pause` if the tool that runs in this block pauses."""
    watch = _Watch(use)
    try:
        with code_watch.reporting(watch):
            yield
    except BaseException as error:
        if is_pause(error):
            use.before_pause = watch.verdict()
        raise
    finally:
        watch.while_following.close()
