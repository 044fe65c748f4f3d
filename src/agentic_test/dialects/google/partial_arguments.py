"""Put together the function calls that Vertex AI streams as `partialArgs`."""

import re
from typing import Any

from agentic_test.dialects.json_access import Json, obj, objs, text

_STEP = re.compile(r"""\[(\d{1,5})\]|\[(['"])(.*?)\2\]|\.([^.\[]+)""")


def _value_of(piece: Json, earlier: Any) -> Any:
    if isinstance(piece.get("stringValue"), str):
        return (earlier if isinstance(earlier, str) else "") + piece["stringValue"]
    return next((piece[key] for key in ("numberValue", "boolValue") if key in piece), earlier)


def _placed(holder: Any, steps: list[str | int], piece: Json) -> Any:
    """`holder`, or a new container, with the piece's value added at the end of the path."""
    if not steps:
        return _value_of(piece, holder)
    step = steps[0]
    if isinstance(step, int):
        items = holder if isinstance(holder, list) else []
        items += [None] * (step + 1 - len(items))
        items[step] = _placed(items[step], steps[1:], piece)
        return items
    fields = holder if isinstance(holder, dict) else {}
    return fields | {step: _placed(fields.get(step), steps[1:], piece)}


def _path_of(piece: Json) -> list[str | int]:
    steps = _STEP.findall(text(piece, "jsonPath").removeprefix("$"))
    return [int(index) if index else quoted or plain for index, _, quoted, plain in steps]


def join_function_calls(parts: list[Json]) -> list[Json]:
    """The parts, with the pieces of each streamed function call merged into its first part."""
    joined: list[Json] = []
    unfinished: Json | None = None
    for part in parts:
        if "functionCall" not in part:
            joined.append(part)
            continue
        piece = obj(part, "functionCall")
        if unfinished is None or piece.get("name"):
            unfinished = {key: value for key, value in piece.items() if key != "partialArgs"}
            joined.append(part | {"functionCall": unfinished})
        for argument in objs(piece, "partialArgs"):
            unfinished["args"] = _placed(unfinished.get("args"), _path_of(argument), argument)
        if not piece.get("willContinue"):
            unfinished = None
    return joined
