"""The model calls that a command makes itself, such as those to a judge."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agentic_test.api.cassette import use_cassette
from agentic_test.api.whole_run import whole_run
from agentic_test.cassette.guard import LiveCallGuard
from agentic_test.cassette.options import resolve_options
from agentic_test.dialects.routing import route_of
from agentic_test.errors import CassetteError
from agentic_test.project.settings import Project
from agentic_test.wire import interception
from agentic_test.wire.messages import Request


@contextmanager
def asking(project: Project, cassette: Path | None, mode: str | None) -> Iterator[None]:
    """Record a block's model calls in a cassette, or else apply the rules for live calls."""
    with whole_run(mode, project):
        options = resolve_options({}, project)
        chosen, source, *_ = options.resolved_mode
        only_replays = chosen == "replay" and source not in ("CI", "settings")

        def refuse_in_replay(request: Request) -> None:
            if only_replays and route_of(request):
                raise CassetteError("--mode replay needs --cassette FILE.")

        live = LiveCallGuard(options, refuse_in_replay)
        with use_cassette(cassette) if cassette else interception.attached(live):
            yield
