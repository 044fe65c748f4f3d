"""`Lookup`: the recordings that may answer one cassette's calls. `ways` finds one among them."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from msgspec.structs import replace

from agentic_test.cassette.interactions import (
    AnyRequest,
    Contents,
    Durations,
    HttpExchange,
    Interaction,
    McpCall,
    is_allowed,
    is_shareable,
)
from agentic_test.cassette.matching.index import RecordingIndex, ReusedRecordings, Shortcut
from agentic_test.cassette.matching.keys import Key, Matcher
from agentic_test.cassette.options import Options
from agentic_test.cassette.ownership import Owners
from agentic_test.cassette.storage.cassette_file import CassetteFile
from agentic_test.cassette.supervision import Runner, Supervisor
from agentic_test.cassette.transaction import Dependencies
from agentic_test.cassette.wording import Wording
from agentic_test.errors import CassetteError, CassetteMismatchError
from agentic_test.files import shown
from agentic_test.project.mode_names import CassetteMode
from agentic_test.project.run import current_run
from agentic_test.project.settings import find_project
from agentic_test.redaction.lazy import LazyRedactor
from agentic_test.wire.messages import Request

# The kinds of facts that hold the verdicts of a take.
CHECKS, SEARCHES = "checks", "searches"
_RENEWING_MODES = (CassetteMode.UPDATE, CassetteMode.RECORD)

if TYPE_CHECKING:
    from agentic_test.cassette.matching.tolerant import StaleSearch, TolerantSearch
    from agentic_test.cassette.renaming import Orphans, RenamedRecording
    from agentic_test.cassette.staging import Stage

__tracebackhide__ = True  # A miss is about the test, so pytest need not show these frames.


def _read_file(lookup: "Lookup") -> Contents | None:
    return lookup.file.load(lookup.options, lookup.redactor)


def _has_labels(recordings: Sequence[Interaction]) -> bool:
    return any(one.label for one in recordings)


def _holding(recordings: Sequence[Interaction]) -> list[HttpExchange]:
    return [one for one in recordings if isinstance(one, HttpExchange) and one.held]


class Source(NamedTuple):
    """Where a cassette's recordings come from."""

    path: Path
    # True if we derived the path from a test, a fixture or a case.
    is_derived: bool = False
    # If false, replay needs the file only once a call is made.
    is_required: bool = True
    # True for the cassette of work that many tests share. Its threads are meant to outlive it.
    is_setup: bool = False
    # True if the path is a vcrpy file whatever its suffix.
    is_vcr: bool = False
    # A file that is not at `path` is looked for here, and then among the `orphans`.
    fallback: Path | None = None
    orphans: "Orphans | None" = None
    read: Callable[["Lookup"], Contents | None] = _read_file
    # These replace what the run's test runner would give.
    supervisor: Supervisor | None = None
    dependencies: Dependencies | None = None


class Wanted:
    """A request that is being looked up, as it was sent. `sent` is the HTTP request behind it.

    A tool of `run_tools` `runs_anyway`.
    """

    def __init__(
        self,
        request: AnyRequest,
        redactor: LazyRedactor,
        *,
        call_id: str = "",
        sent: Request | None = None,
        guess: int | None = None,
        runs_anyway: bool = False,
    ) -> None:
        self.request, self._redactor = request, redactor
        self.call_id, self.sent, self.guess = call_id, sent, guess
        self.runs_anyway = runs_anyway
        self.key: Key | None = None

    @cached_property
    def redacted(self) -> AnyRequest:
        """The request as it would be stored."""
        return self.request.redacted(self._redactor())


class Match(NamedTuple):
    """A recording that answers a request, and the request in the form in which it is stored."""

    request: AnyRequest
    recording: Interaction
    is_staged: bool = False


Way = Callable[["Lookup", Wanted], Match | None]


class Detour(Protocol):
    """Finds the answers of a replay that branches off its recording. Such a run saves nothing."""

    calls_models: bool

    def find(self, wanted: Wanted, usual: Callable[[], Match | None]) -> Match | None:
        """The answer to a request. `usual` finds what a plain replay would."""

    def goes_live(self, wanted: Wanted) -> bool:
        """Whether a request without an answer may be sent."""


class Lookup:
    """Reads a cassette's source in the right mode, and finds recordings in it."""

    def __init__(self, source: Source, options: Options) -> None:
        self.source, self.options = source, options
        self.redactor = LazyRedactor(options.redact)
        self.run = current_run()
        self.file = file = CassetteFile(
            source.path.absolute(), source.fallback, is_vcr=source.is_vcr
        )
        self.wording = Wording(file, options, self.redactor)
        self.supervisor = source.supervisor or self.run.part(Runner).supervise(file.target)
        self.owners = self.run.part(Owners)
        self.use = self.owners.begin_use(
            file.target,
            self.supervisor.test,
            is_derived=source.is_derived,
            exists=file.is_vcr and file.source.exists(),
        )
        if self.owners.is_reopened(self.use) and not options.is_branch:
            file.reuse_parsed_file()
        self.dependencies = source.dependencies or self.supervisor.dependencies
        # A run with faults may follow the one that has just recorded its file.
        reads_draft = options.is_branch or options.resolved_mode.mode is not CassetteMode.REPLAY
        if self.dependencies and reads_draft:
            file.draft = self.dependencies.transaction.draft_of(file.target)
        if options.is_branch:  # It replaces no recording, so none waits for it.
            self.dependencies = None
        # The first mismatch that a stale recording answered.
        self.stale: CassetteMismatchError | None = None
        # The recordings that have answered so far, with None for each call that went live.
        self.answers: list[Interaction | None] = []
        # The facts to save, redacted. Each kind that is set replaces that of `stored_facts`.
        self.facts: dict[str, dict[str, Any]] = {}
        self.renamed: RenamedRecording | None = None
        self._running_test: object = None
        self.detour: Detour | None = None
        self.read()
        self.shared = None
        if options.shared and self.mode is not CassetteMode.LIVE:
            from agentic_test.cassette.shared import SharedCassette, SharedCassettes

            known = self.run.part(SharedCassettes)
            if options.shared not in known:
                known.setdefault(options.shared, SharedCassette(options.shared, options))
            self.shared = known[options.shared]
        # With orphans the error waits for the first request, which shows the file to name in it.
        if self.lacks_file and self.needs_file and not (source.orphans and source.orphans.exist()):
            raise self.wording.missing()

    def read(self) -> None:
        """Decide the mode, and read the file as it is now."""
        self.mode = self.supervisor.mode_for(self.options.resolved_mode.mode, self.use)
        self.stored, self.file.skips_broken = None, self.mode in _RENEWING_MODES
        if self.mode not in (CassetteMode.RECORD, CassetteMode.LIVE):
            self.stored = self.source.read(self)
        stored = self.stored
        self.use.found_incomplete = stored is not None and stored.incomplete
        is_complete = stored is not None and not stored.incomplete
        if stored and not is_complete and self._lacks_only_others(stored):
            is_complete = True
        elif self.mode is CassetteMode.AUTO and not self.options.is_branch and self._is_being_made:
            self.mode = CassetteMode.UPDATE
        # If true, no call may go live.
        self.replay_only = self.mode is CassetteMode.REPLAY or (
            self.mode is CassetteMode.AUTO and is_complete
        )
        self.answer_from(self.stored or Contents([]))

    def _lacks_only_others(self, stored: Contents) -> bool:
        """Whether an incomplete file is whole for this test, and waits for another."""
        from agentic_test.cassette.labels import finished_in

        finished = finished_in(stored, self.supervisor)
        return bool(self.label and finished.get(self.label)) and not all(finished.values())

    @property
    def is_recorded_by_worker(self) -> bool:
        """Whether an xdist worker of this run has recorded into the file."""
        if not (self.owners.shares_files and self.dependencies):
            return False
        return self.dependencies.transaction.has_recorded(self.file.target)

    @property
    def follows_other_tests(self) -> bool:
        """Whether it finds a file that it does not own as other tests of this run have left it."""
        use = self.use
        if use.is_owner or not self.owners.is_replayed_later(use.path):
            return False
        others = self.owners.other_uses(use)
        if len(others) + 1 < len(self.owners.uses[use.path]):
            return False  # The test may replay what it has itself recorded.
        return bool(others) or self.is_recorded_by_worker

    @property
    def _is_being_made(self) -> bool:
        """Whether other tests of this run have begun or resumed the file."""
        if not (self.owners.began_incomplete(self.use) and self.follows_other_tests):
            return False
        others = self.owners.other_uses(self.use)
        return any(o.recorded or o.found_incomplete for o in others) or self.is_recorded_by_worker

    @property
    def label(self) -> str:
        """What stands for the test in the file, if others may use that too. vcrpy has no labels."""
        if self.source.is_vcr or not self.owners.needs_labels(self.use):
            return ""
        return self.supervisor.label()

    @cached_property
    def _can_record_results(self) -> bool:
        is_fixed = self.options.is_branch or self.options.resolved_mode.source == "mode="
        return bool(self.label) and not is_fixed

    def _may_borrow_from(self, label: str) -> bool:
        """A test that is gone may be this one under its old name."""
        if self.replay_only and self._can_record_results:
            return self.supervisor.is_gone(label)
        return self.replay_only

    def answer_from(self, contents: Contents) -> None:
        """Start again with these recordings, none of them used."""
        self.index = RecordingIndex(contents.interactions, Matcher(self.options))
        if self.index.derived(_has_labels):
            from agentic_test.cassette.labels import hidden_results

            self.index.hidden = hidden_results(self.index, self.label, self._may_borrow_from)
        # For a take: those that the file holds, until the attempt sets those to save.
        self.durations: Durations | None = contents.durations
        self.stored_facts = contents.facts
        # The recordings whose tool calls take a value from the test.
        self.holding = self.index.derived(_holding)
        self.tolerant: TolerantSearch | None = None
        self.stale_search: StaleSearch | None = None
        self.shortcut = None
        # The short cut compares requests before redaction, so `redact=` rules it out.
        if self.replay_only and not self.options.redact:
            self.shortcut = Shortcut(self.index)
        else:
            self.redactor()  # It learns the keys that are in the environment now.

    def forget_verdicts(self) -> None:
        """Drop the stored verdicts of checks, which are those of another run."""
        self.stored_facts = self.stored_facts | {CHECKS: {}, SEARCHES: {}}

    @property
    def name(self) -> str:
        """The file's path, as messages show it."""
        return shown(self.file.source)

    @property
    def calls_models(self) -> bool:
        """Whether it is a branch with a live model, which needs the real keys and logins."""
        return self.detour is not None and self.detour.calls_models

    @property
    def is_offline(self) -> bool:
        """Whether it only replays, the calls to models too."""
        return self.replay_only and not self.calls_models

    @property
    def lacks_file(self) -> bool:
        """Whether the mode is replay and there is no file."""
        return self.stored is None and self.mode is CassetteMode.REPLAY

    @property
    def needs_file(self) -> bool:
        """Whether replay needs the file before any call. A test that makes no call leaves none."""
        return self.source.is_required and not self.owners.is_replayed_later(self.file.target)

    @property
    def may_answer(self) -> bool:
        """Whether any call could get its answer from here."""
        if self.replay_only or self.index.recordings:
            return True
        if self.mode is CassetteMode.LIVE:
            return False
        return bool(
            self.staged.interactions or (self.source.orphans and self.source.orphans.exist())
        )

    @cached_property
    def stage(self) -> "Stage":
        """Where answers wait that were paid for and not saved."""
        from agentic_test.cassette.staging import Stage

        root = (self.options.project or find_project()).root
        return Stage(root, self.file.target, self.dependencies.name if self.dependencies else "")

    @cached_property
    def staged(self) -> Contents:
        """The answers that need not be paid for again."""
        contents = self.stage.load()
        if self.mode is not CassetteMode.RECORD:
            return contents
        # Tests that share a file all get its first answer to a request, so they must here too.
        others = reversed(self.owners.other_uses(self.use))
        answers = [one for other in others for one in other.reusable] + contents.interactions
        if self.file.parsed:
            answers = ReusedRecordings(answers, self.file.parsed.caches)
        return replace(contents, interactions=answers)

    @cached_property
    def staged_index(self) -> RecordingIndex:
        """The same, with those that have been used."""
        return RecordingIndex(self.staged.interactions, Matcher(self.options))

    def redacted_again(self, contents: Contents) -> Contents:
        """Recordings from another file, whose test may have redacted less than this one."""
        results = [one.with_redacted_result(self.redactor()) for one in contents.interactions]
        return Contents(results, durations=contents.durations, facts=contents.facts)

    def is_shared(self, request: AnyRequest) -> bool:
        """Whether the request belongs in the shared file."""
        return self.shared is not None and is_shareable(request)

    def find(self, wanted: Wanted, ways: Sequence[Way]) -> Match | None:
        """The first match that any of these ways finds."""
        if self.replay_only and (test := self.supervisor.running_test()) is not self._running_test:
            self._running_test = test
            self.index.begin_another_test()
        if self.detour:
            return self.detour.find(wanted, partial(first_match, ways, self, wanted))
        match = first_match(ways, self, wanted)
        if not self.is_shared(wanted.request):
            self.answers.append(match.recording if match else None)
        return match

    def error_for_miss(self, wanted: Wanted) -> CassetteError | None:
        """The error for a request that has no match, or None if it may go live."""
        if not self.replay_only or (self.detour and self.detour.goes_live(wanted)):
            return None
        if self.shared and is_shareable(wanted.request):
            if not self.shared.exists and self.mode is CassetteMode.AUTO:
                return None
            index, name = self.shared.index(self.options), shown(self.shared.file.target)
            return self.wording.miss(wanted.redacted, index, name)
        if self.stored is None:
            candidates = self.renamed.candidates(wanted.redacted) if self.renamed else []
            return self.wording.missing(next(iter(candidates), None))
        equal = self.index.numbers_of(self.key_of(wanted)) if self.index.hidden else []
        if equal and self.index.hidden.issuperset(equal):
            return self.wording.no_own_result(wanted.redacted, can_record=self._can_record_results)
        incomplete = self.stored.incomplete
        return self.wording.miss(wanted.redacted, self.index, self.name, incomplete=incomplete)

    def read_too_far(self, recording: Interaction) -> CassetteError:
        """The error for reading past the end of a recorded stream that was cut."""
        return self.wording.read_too_far(self.index.recordings.index(recording))

    def unused(self) -> dict[int, Interaction]:
        """The recordings that should have answered a call and have not, by their number."""
        if self.detour:
            return {}
        return {
            number: recording
            for number, recording in self.index.unused().items()
            if number not in self.index.hidden
            and not (isinstance(recording, McpCall) and recording.describes_server)
            and not (self.is_shared(recording.request) or is_allowed(recording, "unused"))
        }

    def key_of(self, wanted: Wanted) -> Key:
        """A request's key under this cassette's masks."""
        wanted.key = wanted.key or self.index.matcher.key(wanted.redacted)
        return wanted.key

    def match(self, request: AnyRequest, number: int | None) -> Match | None:
        """The match with the cassette's recording of this number, if there is a number."""
        return None if number is None else Match(request, self.index.recordings[number])

    def tolerant_search(self) -> "TolerantSearch":
        """The search that allows for spelling and redaction."""
        if self.tolerant is None:
            from agentic_test.cassette.matching.tolerant import TolerantSearch

            self.tolerant = TolerantSearch(
                self.index, self.redactor(), replay_only=self.replay_only
            )
        return self.tolerant


def first_match(ways: Sequence[Way], lookup: Lookup, wanted: Wanted) -> Match | None:
    """Try some ways in turn."""
    for way in ways:
        if match := way(lookup, wanted):
            return match
    return None
