"""Search for a text that redaction would change. Its placeholder may or may not stand for it."""

import re
from collections.abc import Callable
from typing import Any

from agentic_test.cassette.recorder import Recorder
from agentic_test.cassette.verdicts import short_hash
from agentic_test.evals.agent_run import AgentRun
from agentic_test.evals.checks.check import NoEvidence
from agentic_test.project.mode_names import CassetteMode
from agentic_test.redaction.credentials import REDACTED, in_environment, looks_random
from agentic_test.redaction.messages import safe_to_show
from agentic_test.wire import scope

Redact = Callable[[Any], Any]
# Whether what is wanted is in what was seen.
Search = Callable[[Any, Any], bool]
# What the model wrote, before the agent made its replies of that.
Written = Callable[[AgentRun], list[str]]

_AN_ADDRESS = "someone@example.com"


def _redaction_of(run: AgentRun) -> Redact | None:
    """How the run's answers are redacted when they are stored, if they are."""
    if take := run._context.take:  # noqa: SLF001
        return safe_to_show if take.is_kept else None
    if redact := run.trace._redact:  # noqa: SLF001
        return redact
    for handler in reversed(scope.inherited()):
        if isinstance(handler, Recorder) and handler.mode is not CassetteMode.LIVE:
            return handler.redactor().data
    return None


def finds(
    run: AgentRun, search: Search, wanted: Any, seen: Any, written: Written | None = None
) -> bool:
    """The result of a search. Raises NoEvidence if a placeholder may hide what is wanted."""
    if not (redact := _redaction_of(run)):
        return search(wanted, seen)
    hidden = redact(wanted)
    has_take = run._context.take is not None  # noqa: SLF001
    if hidden == wanted and has_take and isinstance(wanted, str) and looks_random(wanted):
        hidden = REDACTED  # It may be a secret that only the recording run knew of.
    if hidden == wanted or not search(hidden, stored := redact(seen)):
        return search(wanted, seen)
    return _decide(
        run,
        short_hash(search.__name__, wanted, stored),
        found=search(wanted, seen),
        has_placeholder=search(hidden, seen),
        was_written=bool(written and search(wanted, written(run))),
    )


def finds_pattern(
    run: AgentRun, pattern: str, flags: int, seen: str, written: Written | None = None
) -> bool:
    """The same for a regular expression, which is tried on texts that redaction may change."""
    search = re.compile(pattern, flags).search
    found = search(seen) is not None
    if not (redact := _redaction_of(run)):
        return found
    samples = [re.sub(r"\\(\W)", r"\1", pattern), *in_environment()]
    if "@" in pattern:
        samples.append(_AN_ADDRESS)
    hidden = {redact(sample) for sample in samples if search(sample)}.difference(samples)
    if not hidden or not any(map((stored := redact(seen)).__contains__, hidden)):
        return found
    return _decide(
        run,
        short_hash(pattern, flags, stored),
        found=found,
        has_placeholder=any(map(seen.__contains__, hidden)),
        was_written=bool(written and any(map(search, written(run)))),
    )


def _decide(
    run: AgentRun, key: str, *, found: bool, has_placeholder: bool, was_written: bool
) -> bool:
    """Decide a search that replay cannot repeat. A take stores its result under the `key`."""
    take = run._context.take  # noqa: SLF001
    if not found and take and not take.has_replayed:
        if was_written:
            raise NoEvidence(
                "the model wrote that text and the reply lacks it, but a take has a placeholder "
                "either way. Only --mode live can test that the agent removes it"
            )
    elif not found and has_placeholder:
        if not take or (found_live := take.live_search(key)) is None:
            remedy = "Record again with --mode record"
            if not take:
                remedy = "Check it in an eval case, or with capture() in the mode live"
            raise NoEvidence(
                f"redaction would change that text, and a placeholder stands where it may have "
                f"been. {remedy}"
            )
        found = found_live
    if take:
        take.searches[key] = found
    return found
