"""The `agentic-test` command. A command's module is imported when it is asked for."""

import importlib
import io
import sys

import click

from agentic_test.cli.output import INTERRUPTED, USAGE, echo_error
from agentic_test.cli.stopping import handling_signals
from agentic_test.errors import AgenticTestError

# For each command: its module and its summary, so that --help need not import any of them.
_COMMANDS = {
    "calibrate": ("calibrate", "Measure how far a judge agrees with your labels."),
    "cassette": ("cassette", "Read, compare and look after cassettes."),
    "compare": ("saved_runs", "Say whether one run is better or worse than another."),
    "drift": ("drift", "Send the recorded requests to a live model, and report what differs."),
    "exec": ("serving", "Run a command with its model calls on a cassette."),
    "faults": ("faults", "Replay each case with each fault at each step."),
    "generate": ("authoring", "Propose eval files for what no case covers."),
    "improve": ("authoring", "Propose edits to the agent's prompts from a run's failures."),
    "init": ("project", "Write a working example: an agent, an eval file and its recording."),
    "inject": ("inject", "Plant instructions in tool results, and see whether the agent obeys."),
    "run": ("run", "Run eval files and decide the gate."),
    "runs": ("saved_runs", "List, show, watch, merge and delete saved runs."),
    "schema": ("project", "Print the JSON Schema of eval files, mocks files or the settings."),
    "score": ("score", "Run checks over OpenTelemetry exports or message logs."),
    "serve": ("serving", "Serve the saved runs and a JSON API for checks, on loopback."),
    "validate": ("project", "Check the settings and the eval files, without importing the agent."),
}


class _Main(click.Group):
    """Prints our errors without a traceback, and exits with code 2, or 130 or 143 after a signal.

    Its own `commands` are stand-ins that have only a name and a summary.
    """

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"{__name__}.commands.{_COMMANDS[cmd_name][0]}")
        commands = (value for value in vars(module).values() if isinstance(value, click.Command))
        return next(command for command in commands if command.name == cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        click.Group(commands=self.commands).format_commands(ctx, formatter)

    def invoke(self, ctx: click.Context) -> None:
        with handling_signals():
            self._invoke(ctx)

    def _invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
            return
        except AgenticTestError as error:
            echo_error(str(error))
        except (KeyboardInterrupt, click.Abort):
            echo_error("Interrupted.")
            raise SystemExit(INTERRUPTED) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            echo_error(
                f"{error.filename or 'A file'}: {error.strerror}. What was there is unchanged."
            )
        raise SystemExit(USAGE)


@click.group(
    cls=_Main,
    commands=[click.Command(name, help=summary) for name, (_, summary) in _COMMANDS.items()],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="agentic-cassette")
def main() -> None:
    """Record an agent's model calls, replay them offline, and gate CI on its behaviour."""
    # A console's encoding may lack some of the characters that a model writes.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
