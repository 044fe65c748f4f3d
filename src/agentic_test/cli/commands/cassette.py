"""`agentic-test cassette`. What loads pydantic is imported only by the command that needs it."""

from pathlib import Path

import click

from agentic_test.analysis import audit
from agentic_test.api.reading import (
    import_vcr,
    is_cassette,
    is_cassette_file,
    load_conversations,
    read_file,
)
from agentic_test.cassette.options import resolve_options
from agentic_test.cassette.storage.cassette_file import VCR_SUFFIXES
from agentic_test.cli.flags import EXISTING, EXISTING_FILE, html_option
from agentic_test.cli.output import (
    FAILED,
    USAGE,
    echo,
    echo_error,
    echo_raw,
    echo_report,
    raise_problems,
)
from agentic_test.cli.revisions import changed_cassettes
from agentic_test.errors import CassetteError, InputError
from agentic_test.files import files_under, save_text, shown
from agentic_test.project.settings import find_project
from agentic_test.redaction.redactor import Redactor
from agentic_test.reports.cassette_diff import changed_of, every_change, summary, to_html
from agentic_test.reports.fitting import fitted
from agentic_test.text import counted
from agentic_test.tools import renewal

# A comment on GitHub holds 65,536 characters.
_COMMENT_BYTES = 65_000


@click.group()
def cassette() -> None:
    """Read, compare and look after cassettes."""
    find_project().load_plugins()  # A cassette may be in a plugin's dialect.


@cassette.command()
@click.argument("file", type=EXISTING_FILE)
def show(file: Path) -> None:
    """Print the conversation, with its tool calls and tokens. FILE may also hold traces."""
    from agentic_test.reports import cassettes

    if is_cassette_file(file):
        echo(cassettes.show(read_file(file)))
        return
    redactor = Redactor(resolve_options({}).redact)
    for number, conversation in enumerate(load_conversations(file)):
        echo("\n" * bool(number) + cassettes.show_conversation(*conversation, redactor))


@cassette.command()
@click.argument("files", nargs=-1, type=click.Path(path_type=Path), metavar="A B | [PATH]...")
@click.option("--git", "revision", metavar="REV", help="Compare the working tree with a revision.")
@click.option("--markdown", is_flag=True, help="Print Markdown, for a pull request.")
@click.option("--all", "in_full", is_flag=True, help="Follow the summary with every cassette.")
@html_option
def diff(
    files: tuple[Path, ...], revision: str | None, markdown: bool, in_full: bool, html: Path | None
) -> None:
    """Print what changed in behaviour: tools, arguments, steps, answer and tokens."""
    from agentic_test.cli.reporting import check_targets

    raise_problems(check_targets(find_project(), {"--html": html}, list(files)))
    if revision is not None:
        pairs = list(changed_cassettes(revision, files))
    elif len(files) == 2:
        pairs = [(f"{files[0]} -> {files[1]}", read_file(files[0]), read_file(files[1]))]
    else:
        raise click.UsageError("Give two cassettes, or --git REV.")
    changed = changed_of(pairs)
    if html:
        save_text(html, to_html(changed, revision))
    blocks = summary(changed, markdown=markdown) if revision is not None and changed else []
    if in_full or revision is None:
        blocks += every_change(changed)
    if markdown and blocks and revision is not None and not in_full:
        echo_raw(fitted(blocks, _COMMENT_BYTES, "--all shows everything.").removesuffix("\n"))
    else:
        echo_report(blocks or ["No cassette changed."], markdown=markdown)


@cassette.command()
@click.argument("paths", nargs=-1, type=EXISTING)
@click.option("--if-present", is_flag=True, help="Exit 0 if there is no cassette.")
def check(paths: tuple[Path, ...], if_present: bool) -> None:
    """Exit 1 unless every cassette parses, is complete and holds no credential.

    What only looks like a secret is a warning, unless the setting strict is true.
    """
    files = list(files_under(paths or [Path()], (".json",)))
    if not paths:
        files = [file for file in files if "cassettes" in file.parts or is_cassette(file)]
    if not files and not if_present:
        raise InputError("No cassette was found.")
    findings = [audit.check(file) for file in files]
    problems = [problem for found in findings for problem in found.problems]
    warnings = [warning for found in findings for warning in found.warnings]
    if find_project().flag("strict"):
        problems, warnings = problems + warnings, []
    total = f"{len(files)} cassettes checked, {len(problems)} problems"
    total += f", {len(warnings)} warnings." if warnings else "."
    echo("\n".join([*problems, *(f"warning: {warning}" for warning in warnings), total]))
    raise SystemExit(FAILED if problems else 0)


@cassette.command()
@click.argument("paths", nargs=-1, type=EXISTING)
@click.option("--yes", is_flag=True, help="Delete them.")
def prune(paths: tuple[Path, ...], yes: bool) -> None:
    """List the cassettes that neither the last pytest run nor an eval file owns."""
    from agentic_test.cli.pruning import unowned

    files, doubt = unowned(find_project(), paths)
    for file in files:
        if yes and not doubt:
            file.unlink()
        echo(f"{'deleted' if yes and not doubt else 'unowned'}  {shown(file)}")
    if doubt:
        echo_error(f"Nothing is deleted: {doubt}. Run the whole of pytest until it passes.")
        raise SystemExit(FAILED if yes else 0)
    if files:
        echo("Done." if yes else "--yes deletes them.")
    else:
        echo("Every cassette has an owner.")


@cassette.command()
@click.argument("paths", nargs=-1, type=EXISTING)
def renew(paths: tuple[Path, ...]) -> None:
    """Accept harmless edits to recorded tools, without running them.

    It stores the fingerprints of their code as it is now, and `cassette diff` shows that.
    """
    found = files_under(paths or [Path()], (".json",))
    if not (files := [file for file in found if file in paths or is_cassette(file)]):
        raise InputError("No cassette was found.")
    renewed, failed = 0, False
    for file in files:
        try:
            if functions := renewal.renew(file):
                echo(f"renewed  {shown(file)}: {', '.join(functions)}")
                renewed += 1
        except CassetteError as error:
            echo_error(str(error))
            failed = True
    echo(f"{counted(len(files), 'cassette')} checked, {renewed} renewed.")
    raise SystemExit(FAILED if failed else 0)


@cassette.command("import")
@click.argument("paths", nargs=-1, required=True, type=EXISTING)
def import_command(paths: tuple[Path, ...]) -> None:
    """Convert vcrpy cassettes, each to a .json beside it, without headers or secrets."""
    options, failed = resolve_options({}), False
    if not (files := list(files_under(paths, VCR_SUFFIXES))):
        raise InputError("No .yaml file was found.")
    for file in files:
        try:
            echo(import_vcr(file, options))
        except CassetteError as error:
            echo_error(str(error))
            failed = True
    raise SystemExit(USAGE if failed else 0)
