"""Turn pydantic's errors about a user's file into plain sentences."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known name, or lists them. It starts with a space."""
    import difflib

    names = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(word.lower(), names, 1):
        return f' Did you mean "{names[close[0]]}"?'
    return f" Known: {', '.join(sorted(names.values()))}." if names else ""


def _resolved(schema: Mapping[str, Any], root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    if "$ref" in schema:
        return _resolved(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    if "properties" not in schema and (choices := schema.get("anyOf") or schema.get("oneOf")):
        return [one for choice in choices for one in _resolved(choice, root)]
    return [schema]


def _schemas_at(root: Mapping[str, Any], place: Iterable[str | int]) -> list[Mapping[str, Any]]:
    schemas = _resolved(root, root)
    for step in place:
        if str(step).startswith("("):  # It is the tag of a union, and no key.
            continue
        tagged = [
            s for s in schemas if s.get("properties", {}).get("type", {}).get("const") == step
        ]
        if isinstance(step, int):
            inner = [s.get("items") for s in schemas]
        else:
            inner = [
                s.get("properties", {}).get(step, s.get("additionalProperties")) for s in schemas
            ]
        schemas = tagged or [
            one for s in inner if isinstance(s, dict) for one in _resolved(s, root)
        ]
    return schemas


def cause_of(
    error: Mapping[str, Any], schema: Mapping[str, Any], written: Sequence[str | int] = ()
) -> str:
    """One of a ValidationError's `errors()` as a sentence. `schema` is the model's JSON Schema.

    `written` is the error's place in the keys that the user wrote, if the model has more levels.
    """
    kind, place, given = error["type"], error["loc"], error["input"]
    keys = place
    if written and kind not in ("missing", "extra_forbidden"):
        keys = written
    name = next((step for step in reversed(keys) if isinstance(step, str)), "the file")
    if kind == "extra_forbidden":
        known = [key for s in _schemas_at(schema, place[:-1]) for key in s.get("properties", ())]
        hint = did_you_mean(name, known)
        if place[-2:-1] == ("expect",):
            hint += " A check of your own needs the setting plugins."
        return f'unknown key "{name}".{hint}'
    if kind == "missing":
        return f'the key "{name}" is missing.'
    if kind in ("literal_error", "enum"):
        known = [
            v for s in _schemas_at(schema, place) for v in s.get("enum", [s.get("const")]) if v
        ]
        return f'"{name}" cannot be {given!r}.{did_you_mean(str(given), map(str, known))}'
    if kind == "union_tag_invalid":
        tag, known = error["ctx"]["tag"], error["ctx"]["expected_tags"].replace("'", "").split(", ")
        return f'unknown type "{tag}".{did_you_mean(tag, known)}'
    if kind == "union_tag_not_found":
        return 'the key "type" is missing.'
    if kind == "bool_type":
        return f'"{name}" must be true or false, not {_short(given)}.'
    if kind == "value_error":
        return str(error["ctx"]["error"])
    if kind in ("model_type", "model_attributes_type", "dict_type"):
        return f'"{name}" must hold keys and values, not {_short(given)}.'
    return f'"{name}": {error["msg"][:1].lower()}{error["msg"][1:]}; it is {_short(given)}.'


def _short(value: Any) -> str:
    text = "empty" if value is None else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
