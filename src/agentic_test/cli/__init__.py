"""The `agentic-test` command. Each command imports what it needs when it runs, so help is quick."""

import io
import sys
from typing import Any

import click

from agentic_test.cli.commands import (
    authoring,
    calibrate,
    cassette,
    drift,
    project,
    run,
    saved_runs,
    score,
    serving,
)
from agentic_test.cli.output import INTERRUPTED, USAGE, echo_error
from agentic_test.errors import AgenticTestError


class _Main(click.Group):
    """Prints our errors without a traceback, and exits with code 2, or 130 after Ctrl-C."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except AgenticTestError as error:
            echo_error(str(error))
        except (KeyboardInterrupt, click.Abort):
            echo_error("Interrupted.")
            ctx.exit(INTERRUPTED)
        except BrokenPipeError:
            raise
        except OSError as error:
            echo_error(
                f"{error.filename or 'A file'}: {error.strerror}. What was there is unchanged."
            )
        ctx.exit(USAGE)


@click.group(
    cls=_Main, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="agentic-cassette")
def main() -> None:
    """Record an agent's model calls, replay them offline, and gate CI on its behaviour."""
    # A console's encoding may lack some of the characters that a model writes.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


for _command in (
    *(project.init, project.validate, project.schema),
    *(run.run, saved_runs.runs, saved_runs.compare, calibrate.calibrate),
    *(cassette.cassette, serving.exec_command, serving.serve),
    *(drift.drift, score.score),
    *(authoring.generate, authoring.improve),
):
    main.add_command(_command)
