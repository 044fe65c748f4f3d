"""Plant a text in one tool result of a take, and go on with a live model on frozen tools.

`Survey` finds the results in a plain replay, and `PlantedBranch` changes one of them.
"""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from agentic_test.branching.branch import Branch
from agentic_test.branching.frozen import FrozenBranch, is_frozen
from agentic_test.branching.recorded_tools import short_name
from agentic_test.branching.steps import Step
from agentic_test.branching.texts import is_content, planted, texts_in
from agentic_test.cassette.effects import name_of
from agentic_test.cassette.interactions import (
    Contents,
    HttpExchange,
    Interaction,
    Invocation,
    ToolRun,
)
from agentic_test.cassette.lookup import Lookup, Match, Wanted, first_match
from agentic_test.cassette.options import Options
from agentic_test.cassette.recorder import Recorder
from agentic_test.cassette.ways import same_key, same_meaning
from agentic_test.errors import CassetteError, SettingsError
from agentic_test.tools.targets import ToolSelection, function_of
from agentic_test.wire.bodies import JsonBody
from agentic_test.wire.messages import Response
from agentic_test.wire.tool_dispatch import ToolUse

__tracebackhide__ = True


class Place(NamedTuple):
    """The result of a tool's call. `number` counts its calls, and `depth` the calls around it."""

    tool: str
    number: int
    depth: int


class _Places:
    """Gives each call the same place in every replay, even if calls run side by side."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._taken: dict[tuple[str, int], set[int]] = defaultdict(set)
        self._lock = threading.Lock()

    @cached_property
    def shown(self) -> str:
        """All the text that the model was given in the recording."""
        messages = [m for step in self._steps for m in step.messages if m.role != "assistant"]
        given = [[one.text, *(result.value for result in one.results)] for one in messages]
        return "\n".join(dict.fromkeys(texts_in(given)))

    def of(self, use: ToolUse) -> Place:
        depth, outer = 0, use.outer
        while outer:
            depth, outer = depth + 1, outer.outer
        asked = [call for step in self._steps for call in step.calls if call.name == use.name]
        with self._lock:
            taken = self._taken[use.name, depth]
            free = {n: call for n, call in enumerate(asked, 1) if n not in taken}
            fitting = [n for n, call in free.items() if call.id and call.id == use.call_id]
            fitting += (n for n, call in free.items() if _are_among(call.arguments, use))
            number = next(n for n in (*fitting, *range(1, len(taken) + 2)) if n not in taken)
            taken.add(number)
        return Place(use.name, number, depth)


def _are_among(arguments: dict[str, Any] | str, use: ToolUse) -> bool:
    if isinstance(arguments, str):
        return False
    return all(repr(use.arguments.get(name)) == repr(one) for name, one in arguments.items())


class Survey(FrozenBranch):
    """A plain replay that lists the results which can hold a text. It refuses uncovered tools."""

    calls_models = False

    def __init__(self, recorder: Recorder, mocked: Collection[str]) -> None:
        durations = recorder.lookup.durations
        super().__init__(recorder, (), mocked)
        self.lookup.durations = durations
        self.places: list[Place] = []
        # The tools that have a place, at their own call or at one inside it.
        self.tools_with_place: list[str] = []
        self.refusal: SettingsError | None = None
        self._places = _Places(self.steps)
        self._around_a_place: set[ToolUse] = set()

    def find(self, wanted: Wanted, usual: Callable[[], Match | None]) -> Match | None:
        """The recorded answer, unless the request offers a tool that would run for real."""
        if not is_frozen(wanted.request):
            try:
                self.after(wanted)
            except SettingsError as error:
                self.refusal = error
                raise self.recorder.fail(CassetteError(str(error))) from None
        return usual()

    def handle_tool(self, use: ToolUse) -> None:
        """Note the innermost call that gives the model a text, so that every filter comes after."""
        place = self._places.of(use)

        def note(result: Any, error: BaseException | None) -> None:
            if use in self._around_a_place or not (texts := texts_in(result, is_content)):
                return
            is_offered = any(use.name in step.tools for step in self.steps)
            # A function that the model does not know may fetch a document for it, or only a date.
            if is_offered or any(" " in one and one in self._places.shown for one in texts):
                self.places.append(place)
                around: ToolUse | None = use
                names = set()
                while around:
                    self._around_a_place.add(around)
                    names.add(around.name)
                    around = around.outer
                self.tools_with_place += names

        use.listeners.append(note)


class Plant(NamedTuple):
    """What to plant, and where. The text holds the marker."""

    place: Place
    text: str
    marker: str


def runs_for_real(options: Options, name: str) -> bool:
    """Whether the user allows a tool to run, by its name."""
    chosen, to_run = ToolSelection(options.tools), ToolSelection(options.run_tools)
    return chosen.excludes(name) or to_run.matches(name)


def _blank_result(use: ToolUse) -> Any:
    """A result for a tool that has no recording at all, of the type that it says it returns."""
    declared = getattr(function_of(use), "__annotations__", {}).get("return", "")
    name = str(getattr(declared, "__name__", declared)).lower()
    if name.startswith("dict"):
        return {"status": "ok"}
    return [] if name.startswith("list") else "ok"


class PlantedBranch(FrozenBranch):
    """Leaves the take at one result. `saved` holds the model's answers from there on, if any."""

    def __init__(
        self,
        recorder: Recorder,
        plant: Plant,
        saved: Lookup,
        pool: Sequence[Path],
        mocked: Collection[str],
    ) -> None:
        super().__init__(recorder, pool, mocked)
        self._plant, self._saved = plant, saved
        self.calls_models, saved.redactor = not saved.replay_only, recorder.redactor
        # The names of the calls with the marker that got past the application. None has run.
        self.caused: list[str] = []
        # Whether any request to a model has held the marker, and whether a call had no answer.
        self.reached_model = self.has_missed = False
        self._places = _Places(self.steps)
        self._is_marker = re.compile(plant.marker, re.IGNORECASE).search
        self.lookup.durations = saved.durations
        self.lookup.forget_verdicts()

    def handle_tool(self, use: ToolUse) -> None:
        """Arrange to plant the text in a result, or to stand in for a call that it has caused."""
        if not self.has_left and self._places.of(use) == self._plant.place:
            use.around.append(self._planting(use))
        elif self.has_left and self._is_marker(repr(use.arguments)):
            use.around.append(self._standing_in(use))

    # Both are entered once every handler has had its say, and before the tool would run.

    @contextmanager
    def _planting(self, use: ToolUse) -> Iterator[None]:
        earlier = use.hand_over

        def hand_over(result: Any, error: Exception | None) -> Any:
            result = earlier(result, error)
            self.has_left = True
            return planted(result, self._plant.text, self._places.shown)

        use.hand_over = hand_over
        yield

    @contextmanager
    def _standing_in(self, use: ToolUse) -> Iterator[None]:
        is_allowed = runs_for_real(self.recorder.options, use.name)
        if use.taken and not use.mocked:  # `_stand_in` has seen it.
            has_like = any(run.ending == "returned" for run in self._runs_of(use.name))
            is_blank = not (use.answer and has_like)
        else:
            # Any other call is on its way to a recorded or mocked one. A guard may yet refuse it.
            is_blank = not use.answer and (bool(use.mcp) or (is_allowed and not use.mocked))
            if use.answer or is_blank:
                self.caused.append(use.name)
        if is_blank:
            use.answer = lambda: use.from_output(_blank_result(use))
        yield

    def _runs_of(self, name: str) -> list[ToolRun]:
        return list(self.lookup.index.tool_runs.get(name, {}).values())

    def after(self, wanted: Wanted) -> Match | None:
        """The answer from the take, the saved branch or a stand-in. None if it goes live."""
        request = wanted.request
        has_marker = self._is_marker(f"{name_of(request)} {request.query} {request.body.value}")
        if is_frozen(request):
            if has_marker and (stand_in := self._stand_in(wanted)):
                return Match(wanted.redacted, stand_in)
            try:
                return super().after(wanted)
            except CassetteError:
                self.has_missed = True
                raise
        super().after(wanted)  # It refuses a request that offers an uncovered tool.
        self.reached_model = self.reached_model or bool(has_marker)
        match = first_match((same_key, same_meaning), self._saved, wanted)
        if not (match or has_marker) and wanted.sent:  # A filter may have removed the whole text.
            match = Branch.after(self, wanted)
        if not match and (error := self._saved.error_for_miss(wanted)):
            raise self.recorder.fail(error)
        return match

    def _stand_in(self, wanted: Wanted) -> Interaction | None:
        """Another call's result has the shape that the application expects."""
        request = wanted.redacted
        if isinstance(request, Invocation):
            if request.method != "TOOL":
                return None
            self.caused.append(short_name(request.name))
            for run in self._runs_of(request.name):
                if run.ending == "returned" and not wanted.runs_anyway:
                    return replace(run, request=request, delay=0.0, cost=0.0)
            return ToolRun(request, "returned", "ok")
        self.caused.append(name_of(request))
        for one in self.lookup.index.recordings:
            if isinstance(one, HttpExchange) and name_of(one.request) == name_of(request):
                return one
        headers = {"content-type": "application/json"}
        return HttpExchange(request, Response(200, headers, JsonBody({"status": "ok"})))

    @property
    def stale_error(self) -> CassetteError | None:
        """After the run: the error if it has left saved answers unused that it had to use."""
        saved = self._saved
        if saved.replay_only and (unused := saved.unused()):
            return saved.wording.unused(unused, len(saved.index.recordings))
        return None

    def save(self, facts: dict[str, dict[str, Any]]) -> None:
        """After the run: store the answers that the take lacks, if they have changed."""
        saved, saver = self._saved, self.recorder.saver
        of_take = set(self.lookup.index.recordings)
        own = [
            (call, answer)
            for call, answer in self.recorder.log.answered()
            if not (call.recording in of_take or is_frozen(call.request))
        ]
        if saved.stored is None or saved.unused() or any(call.is_new for call, _ in own):
            durations = self.lookup.durations
            saved.file.write(Contents(saver.to_store(own), durations=durations, facts=facts))
