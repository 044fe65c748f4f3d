"""Ask git for the current commit and branch, and for the cassettes of a revision."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from agentic_test.api.reading import PLAIN
from agentic_test.cassette.interactions import Contents
from agentic_test.cassette.options import resolve_options
from agentic_test.cassette.ownership import is_unasked_branch
from agentic_test.cassette.storage import file_format
from agentic_test.cassette.storage.cassette_file import VCR_SUFFIXES, read_bytes
from agentic_test.errors import CassetteFormatError, InputError
from agentic_test.redaction.messages import redact_message
from agentic_test.redaction.redactor import Redactor

# For each CI service: a variable that it always sets, any that it sets only in the build of a tag,
# and those that name the branch. The source branch of a pull request comes first.
_CI_SERVICES = (
    ("GITHUB_ACTIONS", "", ("GITHUB_HEAD_REF", "GITHUB_REF")),
    ("GITLAB_CI", "CI_COMMIT_TAG", ("CI_MERGE_REQUEST_SOURCE_BRANCH_NAME", "CI_COMMIT_REF_NAME")),
    ("CIRCLECI", "CIRCLE_TAG", ("CIRCLE_BRANCH",)),
    ("BUILDKITE", "BUILDKITE_TAG", ("BUILDKITE_BRANCH",)),
    ("TF_BUILD", "", ("SYSTEM_PULLREQUEST_SOURCEBRANCH", "BUILD_SOURCEBRANCH")),
    (
        "JENKINS_URL",
        "TAG_NAME",
        ("CHANGE_BRANCH", "ghprbSourceBranch", "BRANCH_NAME", "GIT_BRANCH"),
    ),
)


def _git(*arguments: str) -> bytes:
    done = subprocess.run(["git", *arguments], capture_output=True)
    if done.returncode:
        raise InputError(f"git {arguments[0]}: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def current_commit(folder: Path) -> str | None:
    """The short hash of the commit, with "-dirty" if tracked files differ. None outside git."""
    try:
        describe = "describe", "--always", "--dirty", "--exclude=*"
        described = _git("-C", str(folder), "--no-optional-locks", *describe)
    except (InputError, OSError):
        return None
    return described.decode().strip()


def current_branch(folder: Path) -> str | None:
    """The checked-out branch or, in a detached checkout, the one that CI names, redacted."""
    name = _branch_in_git(folder) or _branch_in_ci()
    return name and redact_message(name, Redactor(resolve_options({}).redact))


def _branch_in_git(folder: Path) -> str | None:
    with suppress(InputError, OSError):
        name = _git("-C", str(folder), "symbolic-ref", "--quiet", "HEAD")
        return name.decode(errors="replace").strip().removeprefix("refs/heads/")
    return None


def _branch_in_ci() -> str | None:
    """The branch of a build, or the source branch of its pull request. A tag has none."""
    for service, tag, variables in _CI_SERVICES:
        if not os.environ.get(service) or os.environ.get(tag):
            continue
        for variable in variables:
            name = os.environ.get(variable, "")
            if variable == "GIT_BRANCH":  # Jenkins puts the remote in front.
                name = name.removeprefix("refs/remotes/").removeprefix("origin/")
            name = name.removeprefix("refs/heads/")
            if name and not name.startswith("refs/"):
                return name
    return None


def _names(*arguments: str) -> set[str]:
    names = map(os.fsdecode, _git(*arguments).split(b"\0"))
    return {name for name in names if name.endswith((".json", *VCR_SUFFIXES))}


def _replaced_vcr_file(commit: str, name: str, then: set[str]) -> Contents | None:
    """What the vcrpy file held that this new cassette replaces, if there was one."""
    stem = name.removesuffix(".json")
    names = [stem + suffix for suffix in VCR_SUFFIXES] + [stem.removesuffix(".agentic") + ".json"]
    for older in then.intersection(names):
        # Not at the top: it imports vcrpy.
        from agentic_test.cassette.storage import vcr_reader

        data = _git("cat-file", "blob", f"{commit}:./{older}")
        with suppress(CassetteFormatError):  # It is some other file with that name.
            return vcr_reader.read(data, older, PLAIN, Redactor(resolve_options({}).redact))
    return None


def changed_cassettes(
    revision: str, paths: Sequence[Path]
) -> Iterator[tuple[str, Contents | None, Contents | None]]:
    """Each changed cassette's name, its contents at the revision, and its contents now."""
    commit = (
        _git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").decode().strip()
    )
    within = ["--", *map(str, paths)]
    then = _names("ls-tree", "-r", "-z", "--name-only", commit)
    changed = _names("diff", "--name-only", "--relative", "--no-renames", "-z", commit, *within)
    for name in sorted(
        changed | _names("ls-files", "--others", "--exclude-standard", "-z", *within)
    ):
        if not name.endswith(".json") or is_unasked_branch(Path(name), paths):
            continue
        sides = (
            _git("cat-file", "blob", f"{commit}:./{name}") if name in then else None,
            read_bytes(Path(name)),
        )
        if any(data and file_format.is_ours(data) for data in sides):
            old, new = (None if data is None else file_format.read(data, name) for data in sides)
            if old is None and (old := _replaced_vcr_file(commit, name, then)) is None:
                name += " (new)"
            elif new is None:
                name += " (deleted)"
            yield name, old, new
