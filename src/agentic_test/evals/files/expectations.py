"""Build the model of `expect` from the checks. Each check with a `key` is one entry."""

import sys
from collections.abc import Iterator, Sequence
from functools import cache
from types import ModuleType
from typing import Annotated, Any, Literal, Self, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    PydanticUserError,
    TypeAdapter,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    create_model,
    model_validator,
)

from agentic_test.errors import SettingsError
from agentic_test.evals.checks import answer, judged, limits, metrics, pauses, retrieval, tools
from agentic_test.evals.checks.answer import Custom, Text
from agentic_test.evals.checks.check import Amount, Check, Not, Resolver, Search, as_required
from agentic_test.evals.checks.logic import MAX_NESTING, TOO_DEEP, AnyOf, all_of
from agentic_test.evals.checks.metrics import Metric, Share
from agentic_test.evals.checks.trajectory import Trajectory
from agentic_test.evals.files.written_checks import entries_under
from agentic_test.project.schema import ImportPath
from agentic_test.project.settings import Project
from agentic_test.validation_messages import did_you_mean


class ImportedCheck(Check):
    """A check, or a function of the run that returns None to pass or the reason to fail."""

    key = "python"
    repeats = True
    function: ImportPath

    @property
    def description(self) -> str:
        return self.function

    def load_named(self, resolver: Resolver) -> Check:
        target = resolver.load(self.function)
        if isinstance(target, Check):
            return target
        if not callable(target) or isinstance(target, type):
            raise SettingsError(f'"{self.function}" is neither a function nor a check.')
        return Custom(statement=self.function, function=target)


class ImportedMetric(ImportedCheck):
    """A function of the run that returns a value from 0 to 1."""

    key = "metric"
    name: Text | None = None
    at_least: Share = 1

    def load_named(self, resolver: Resolver) -> Check:
        if not callable(target := resolver.load(self.function)):
            raise SettingsError(f'"{self.function}" is not a function.')
        name = self.name or self.function.rpartition(":")[2]
        return Metric(name=name, function=target, at_least=self.at_least)


MAX_CRITERIA = 10
_EXPECT: Any = Self  # In the model of `expect`, this is that model.
CheckTypes = tuple[type[Check], ...]


class _Options(BaseModel, extra="forbid", strict=True):
    """What a file may say of any check, unless that has a field of the same name."""

    weight: Amount = 1
    required: bool = False


_OPTIONS = _Options.model_fields


def _has_own_key(kind: type) -> bool:
    """A subclass inherits its parent's key, and that does not make it an entry."""
    return issubclass(kind, Check) and (bool(vars(kind).get("key")) or _key_is_a_field(kind))


def _key_is_a_field(kind: type[Check]) -> bool:
    """pydantic makes a field of `key: str = "name"`, which was surely meant as the check's key."""
    return "key" in kind.model_fields and isinstance(kind.model_fields["key"].default, str)


def _keyed_checks_in(modules: Sequence[ModuleType]) -> list[type[Check]]:
    values = (value for module in modules for value in list(vars(module).values()))
    return [value for value in values if issubclass(type(value), type) and _has_own_key(value)]


# A plugin may have had any other key before we did, so its check keeps the key.
_RESERVED: CheckTypes = (
    *_keyed_checks_in([answer]),
    *(tools.CalledTool, tools.DidNotCallTool, tools.ToolSequence, tools.UsedTool, tools.UnusedTool),
    *(limits.MaxSteps, limits.MaxTokens, limits.MaxCost, limits.MaxDuration, judged.Criterion),
)
# A case's checks run in this order.
_IN_ORDER: CheckTypes = (
    *_RESERVED,
    *_keyed_checks_in([metrics]),
    Trajectory,
    *_keyed_checks_in([tools, judged]),
    *(ImportedCheck, ImportedMetric),
    *_keyed_checks_in([limits, retrieval, pauses]),
    *(Not, AnyOf),
)
_BUILT_IN = {kind.key: kind for kind in _IN_ORDER}
BUILT_IN_CHECKS: CheckTypes = tuple(_BUILT_IN.values())


def _subclasses(kind: type[Check]) -> Iterator[type[Check]]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _plugin_checks(plugins: Sequence[ModuleType]) -> list[type[Check]]:
    """The keyed checks in the plugins' packages, and in whatever the plugins import by name."""
    values = (value for plugin in plugins for value in vars(plugin).values())
    imported = [value for value in values if type(value) is ModuleType]
    packages = {module.__name__.partition(".")[0] for module in (*plugins, *imported)}
    homes = sorted({kind.__module__ for kind in _subclasses(Check)} & sys.modules.keys())
    inside = [sys.modules[name] for name in homes if name.partition(".")[0] in packages]
    return _keyed_checks_in([*plugins, *inside])


def keyed_checks(project: Project) -> CheckTypes:
    """The checks that `expect` takes in this project. Raises SettingsError for an unusable one."""
    by_key = {str(kind.key): kind for kind in BUILT_IN_CHECKS}
    for kind in _plugin_checks(project.load_plugins()):
        if kind in by_key.values() or kind in BUILT_IN_CHECKS:
            continue
        if problem := _problem_of(kind, by_key):
            name = f"{kind.__module__}.{kind.__qualname__}"
            raise SettingsError(f"{project.place('plugins')}: the check {name} {problem}")
        by_key[str(kind.key)] = kind
    return tuple(by_key.values())


def _problem_of(kind: type[Check], earlier: dict[str, type[Check]]) -> str | None:
    if _key_is_a_field(kind):
        return 'has a field called "key". To name the check, leave out the type: key = "name".'
    if not isinstance(kind.key, str):
        return f"has the key {kind.key!r}, which is not a string."
    if (taken := earlier.get(kind.key)) and (taken in _RESERVED or taken not in BUILT_IN_CHECKS):
        return f'has the key "{kind.key}", which is taken. Give it another.'
    if kind.shorthand is not None and kind.shorthand not in kind.model_fields:
        hint = did_you_mean(kind.shorthand, kind.model_fields)
        return f'has the shorthand "{kind.shorthand}", which is not one of its fields.{hint}'
    description = getattr(kind, "description", None)
    if kind.examine is Check.examine or description is Check.description or callable(description):
        return 'needs both an "examine" method and a "description" property.'
    try:
        kind.model_json_schema()
    except PydanticUserError:
        return "has a field that a JSON or YAML file cannot hold. Use JSON types for its fields."
    return None


def one_or_more(item: Any, **limits: Any) -> Any:
    """The type of a list in which a single item may be written without the brackets."""
    listed = BeforeValidator(
        lambda value: value if isinstance(value, list) else [value],
        json_schema_input_type=item | Annotated[list[item], Field(**limits)],
    )
    return Annotated[list[item], Field(**limits), listed]


def _shorthand_of(kind: type[Check]) -> str | None:
    """The field that the check names, or else its only required field, or else its only field."""
    if kind is judged.Relevant:  # Its only field is the judge, which is seldom named.
        return None
    fields = kind.model_fields
    candidates = [name for name, field in fields.items() if field.is_required()] or list(fields)
    if kind.shorthand or len(candidates) != 1:
        return kind.shorthand
    return candidates[0]


def _options_of(kind: type[Check]) -> list[str]:
    return [name for name in _OPTIONS if name not in kind.model_fields]


def _with_given(options: dict[str, Any], check: Check) -> Check:
    """The check with the options that a file gives it."""
    given = _Options.model_validate(options)
    if "weight" in options:
        check = check.weighted(given.weight)
    return as_required(check) if given.required else check


class _Entry:
    """The ways to write one check under `expect`: `true`, a plain value, or a mapping of fields."""

    def __init__(self, kind: type[Check]) -> None:
        self._kind = kind
        self._needs_value = any(field.is_required() for field in kind.model_fields.values())
        self._options = _options_of(kind)
        name = _shorthand_of(kind)
        self._shorthand = kind.model_fields[name] if name else None
        self._key = (self._shorthand and self._shorthand.alias) or name
        # A check that needs no value is switched on with `true`. For these two and for a plugin's,
        # that is a value of the shorthand.
        is_ours = kind in BUILT_IN_CHECKS and kind not in (answer.Succeeded, pauses.WaitsFor)
        self._takes_true = not self._needs_value and (name is None or is_ours)

    def __get_pydantic_json_schema__(self, core: Any, handler: GetJsonSchemaHandler) -> Any:
        """What a file may hold. It is worked out only here, since a run does not need it."""
        short: Any = Literal[True]
        if self._shorthand:
            short = self._shorthand.annotation
            if get_origin(short) is dict and self._shorthand.metadata:
                short = Annotated[short, *self._shorthand.metadata]
        elif self._needs_value:
            short = self._kind
        if self._takes_true:
            short = Literal[True] | short
        return handler(TypeAdapter(short | _with_options(self._kind)).core_schema)

    def _fields(self, value: Any) -> Any:
        if self._takes_true and isinstance(value, bool):
            if not value:
                raise ValueError(
                    f'"{self._kind.key}" cannot be false. Write true, or leave it out.'
                )
            return {}
        if self._shorthand is None:
            return value
        short = self._shorthand.annotation
        if value is None and short is Any:
            raise ValueError(f'"{self._kind.key}" needs a value.')
        if isinstance(value, dict) and self._is_long_form(value):
            return value
        return {self._key: value}

    def _is_long_form(self, value: dict[str, Any]) -> bool:
        """Whether a mapping has the check's fields, and is not itself the plain value."""
        short = self._shorthand and self._shorthand.annotation
        if dict not in (short, get_origin(short)):
            return True
        if self._kind in BUILT_IN_CHECKS:
            options = {"replies", *(self._options if self._kind is metrics.AnswerHas else ())}
            if self._key not in value and (doubtful := sorted(options & value.keys())):
                raise ValueError(
                    f'"{doubtful[0]}" may be an option or a part of the value. Put the value under '
                    f'"{self._key}", and any options beside that.'
                )
            return self._key in value
        return self._key in value and {self._key} < value.keys() <= {self._key, *self._options}

    def check(self, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """The check that a written value stands for."""
        fields, options = self._fields(value), {}
        if isinstance(fields, dict):
            options = {name: fields[name] for name in self._options if name in fields}
            fields = {name: given for name, given in fields.items() if name not in options}
        return _with_given(options, _in_file(validate(fields)))


def _in_file(check: Check) -> Check:
    if isinstance(check, Search):
        return check.in_file()
    return check


def _not_empty(checks: list[Check]) -> list[Check]:
    if not checks:
        raise ValueError("an empty list checks nothing. Fill it in, or leave it out.")
    return checks


def _filled(expect: Any) -> list[Check]:
    if not (checks := list(expected(expect))):
        raise ValueError("this checks nothing. Add a check, or leave it out.")
    return checks


def _negations(value: Any, validate: ValidatorFunctionWrapHandler) -> list[Check]:
    """Each check is negated by itself. "Not all of them" would pass with one that is forbidden."""
    _refuse_unclear({Not.key: value})
    return [~check for check in _filled(validate(value))]


def _alternatives(value: Any, validate: ValidatorFunctionWrapHandler) -> Check:
    _refuse_unclear({AnyOf.key: value})
    if not (isinstance(value, list) or (isinstance(value, dict) and "checks" in value)):
        raise ValueError('"any_of" takes a list, such as [{contains: yes}, {tools: search}].')
    if isinstance(value, list):
        value = {"checks": value}
    if unknown := sorted(map(str, value.keys() - {"checks", *_OPTIONS})):
        raise ValueError(f'unknown key "{unknown[0]}".{did_you_mean(unknown[0], _OPTIONS)}')
    if isinstance(value["checks"], list) and len(value["checks"]) < 2:
        raise ValueError('"any_of" needs two alternatives or more, each as an item of its list.')
    alternatives = [all_of(_filled(one)) for one in validate(value["checks"])]
    return _with_given(
        {k: v for k, v in value.items() if k != "checks"}, AnyOf(checks=alternatives)
    )


class _WithLongForm:
    """Adds `{checks: [...], weight: ...}` to the JSON Schema of `any_of`."""

    def __get_pydantic_json_schema__(self, core: Any, handler: GetJsonSchemaHandler) -> Any:
        listed = handler(core) | {"minItems": 2}
        options = _Options.model_json_schema()["properties"]
        long_form = {"type": "object", "properties": {"checks": listed, **options}}
        long_form |= {"required": ["checks"], "additionalProperties": False}  # type: ignore[dict-item]
        return {"anyOf": [listed, long_form]}


def _entry_type(kind: type[Check]) -> Any:
    if kind is Not:
        return Annotated[_EXPECT, WrapValidator(_negations)]
    if kind is AnyOf:
        return Annotated[list[_EXPECT], WrapValidator(_alternatives), _WithLongForm()]
    entry = _Entry(kind)
    one = Annotated[kind, WrapValidator(entry.check), entry]  # type: ignore[valid-type]
    if issubclass(kind, judged.Criterion):
        return Annotated[one_or_more(one, max_length=MAX_CRITERIA), AfterValidator(_not_empty)]
    if kind.repeats:
        return Annotated[one_or_more(one), AfterValidator(_not_empty)]
    return one


@cache
def _with_options(kind: type[Check]) -> type[BaseModel]:
    """The fields of a check as a file writes them, for the JSON Schema."""
    fields: dict[str, Any] = {name: (f.annotation, f) for name, f in kind.model_fields.items()}
    fields |= {name: (_OPTIONS[name].annotation, _OPTIONS[name]) for name in _options_of(kind)}
    return create_model(kind.__name__, __config__=kind.model_config, __doc__=kind.__doc__, **fields)


class _Expect(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, json_schema_extra={"minProperties": 1})

    @model_validator(mode="before")
    @classmethod
    def _has_no_option(cls, written: Any) -> Any:
        for name in _OPTIONS:
            is_key = any(field.alias == name for field in cls.model_fields.values())
            if isinstance(written, dict) and name in written and not is_key:
                raise ValueError(
                    f'"{name}" goes among the arguments of one check, as in '
                    f"contains: {{text: sorry, {name}: ...}}."
                )
        return written


@cache
def expect_model(checks: CheckTypes) -> type[BaseModel]:
    """The model of `expect`, with an entry for each of these checks."""
    # A key need not be a valid field name, so it is the field's alias.
    fields: dict[str, Any] = {
        f"check_{number}": (
            _entry_type(kind),
            Field(None, alias=kind.key, description=kind.__doc__),
        )
        for number, kind in enumerate(sorted(checks, key=lambda kind: kind is judged.Criterion))
    }
    return create_model("Expect", __base__=_Expect, **fields)


def expected(expect: BaseModel) -> Iterator[Check]:
    """The checks in an `expect`, with the judge's criteria last."""
    for value in vars(expect).values():
        if isinstance(value, list):
            yield from value
        elif value is not None:
            yield value


def _refuse_unclear(expect: dict[Any, Any]) -> None:
    """Raise ValueError for a `not` or an `any_of` that is too deep, or could be read two ways."""
    for place, key, value, _ in entries_under(expect):
        above = [step for step in place[:-1] if step in (Not.key, AnyOf.key)]
        if len(above) > MAX_NESTING:
            raise ValueError(TOO_DEEP)
        has_several = _BUILT_IN.get(key, Check).repeats and isinstance(value, list) and value[1:]
        if has_several and above[-1] == AnyOf.key and Not.key in above:
            raise ValueError(
                f'in a negated any_of, a list under "{key}" would be forbidden only as a whole. '
                'Make each item an alternative, or put the list right under "not".'
            )


def item_field(key: str) -> str | None:
    """The field for each item, if a list in a cell makes one built-in check of each."""
    kind = _BUILT_IN.get(key)
    name = _shorthand_of(kind) if kind and kind.repeats else None
    return name if name in ("text", "name", "rubric") else None
