"""Find assignments that outlast a function's call. A profile function is told only of calls."""

import dis
from collections import defaultdict
from decimal import Decimal
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType

_BUILDS = ("BUILD_LIST", "BUILD_SET", "BUILD_MAP", "BUILD_CONST_KEY_MAP")
_EXTENDS = ("LIST_EXTEND", "SET_UPDATE", "DICT_UPDATE")
_STORES_LOCAL = ("STORE_FAST", "STORE_DEREF", "STORE_NAME")
_NEVER_GO_ON = ("RETURN_VALUE", "RETURN_CONST", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACK")
_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CONST", "LOAD_SMALL_INT")


def _names(step: dis.Instruction) -> tuple[object, ...]:
    """From Python 3.13 on, one instruction may name two variables."""
    if "FAST" in step.opname and isinstance(step.argval, tuple):
        return step.argval
    return (step.argval,)


@lru_cache(maxsize=256)
def own_names(code: CodeType) -> frozenset[str]:
    """The variables that only ever hold a container or an object which this call has made."""
    made, others = set[str](), set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    for before, step in pairwise(dis.get_instructions(code)):
        if step.opname.startswith(_STORES_LOCAL):
            is_new = before.opname in _BUILDS + _EXTENDS and not step.is_jump_target
            names = [str(name) for name in _names(step)]
            (made if is_new else others).add(names[0])
            if step.opname == "STORE_FAST_STORE_FAST":
                others.add(names[1])
    own = made - others - set(code.co_freevars)
    if code.co_name in ("__init__", "__post_init__"):
        own.update(code.co_varnames[:1])
    return frozenset(own)


def _leading_to(code: CodeType, place: int) -> set[int]:
    """The offsets of the instructions that may have run before the one at this place."""
    listing = dis.Bytecode(code)
    steps, sources = list(listing), defaultdict(list)
    for step, following in pairwise(steps):
        if not step.opname.startswith(_NEVER_GO_ON):
            sources[following.offset].append(step.offset)
    for step in steps:
        if step.opcode in dis.hasjrel:
            sources[step.argval].append(step.offset)
    for entry in getattr(listing, "exception_entries", ()):
        sources[entry.target] += (s.offset for s in steps if entry.start <= s.offset < entry.end)
    found: set[int] = set()
    left = [step.offset for step in steps if step.offset <= place][-1:]
    while left:
        if (offset := left.pop()) not in found:
            found.add(offset)
            left += sources[offset]
    return found


def _outlasts(frame: FrameType, steps: list[dis.Instruction], number: int) -> bool:
    step, code = steps[number], frame.f_code
    if step.opname == "BINARY_OP" and step.argrepr.endswith("="):  # `+=` changes a list in place.
        name = str(_names(steps[number + 1])[0])
        is_value = isinstance(frame.f_locals.get(name, ""), str | int | float | tuple | Decimal)
        return not (is_value or name in own_names(code))
    if not step.opname.startswith(("STORE_", "DELETE_")) or "FAST" in step.opname:
        return False
    if step.opname.endswith("_DEREF"):
        return step.argval in code.co_freevars
    depth = {"STORE_ATTR": 1, "STORE_SUBSCR": 2}.get(step.opname)
    loaded: list[object] = []
    for earlier in reversed(steps[:number]):
        if not (depth and earlier.opname.startswith(_LOADS)):
            break
        loaded += reversed(_names(earlier))
        if len(loaded) >= depth:
            return loaded[depth - 1] not in own_names(code)
    return True


def assigns_before(frame: FrameType, place: int) -> int | None:
    """The line of such an assignment on a way to this place in a frame's code, if there is one."""
    steps, before = list(dis.get_instructions(frame.f_code)), _leading_to(frame.f_code, place)
    for number, step in enumerate(steps):
        if step.offset in before and _outlasts(frame, steps, number):
            return (step.positions and step.positions.lineno) or frame.f_code.co_firstlineno
    return None
