"""Run eval files as pytest items, one for each case."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import pytest

from agentic_test.errors import AgenticTestError, CassetteMismatchError
from agentic_test.evals.execution.planner import report_for
from agentic_test.evals.execution.scheduler import run_plan
from agentic_test.evals.execution.variants import Variant, chosen_variants
from agentic_test.evals.files.building import CaseBuilder
from agentic_test.evals.files.loading import FileCase, Loader
from agentic_test.evals.results.records import CaseResult
from agentic_test.evals.results.totals import no_result_in
from agentic_test.project.settings import Project
from agentic_test.pytest_plugin.supervision import TRANSACTION
from agentic_test.text import for_terminal

# The items of one pytest run share it, so that each agent is imported and set up once.
_BUILDERS = pytest.StashKey[dict[Project, CaseBuilder]]()


def _count(case: CaseResult) -> str:
    text = f"{case.passes} of {case.repeats} attempts passed"
    if no_result := str(no_result_in([case])):
        text += f" ({no_result})"
    return text


class EvalFile(pytest.File):
    """Collects the cases of one eval file."""

    def __init__(self, *, project: Project, **options: Any) -> None:
        super().__init__(**options)
        self._project = project

    def collect(self) -> Iterator["EvalItem"]:
        """One item for each case."""
        try:
            cases = Loader(self._project).load_all([str(self.path)])
            variants: Sequence[Variant | None] = chosen_variants(self._project)
        except AgenticTestError as error:
            raise self.CollectError(for_terminal(str(error))) from None
        for case, variant in product(cases, variants or [None]):
            name = f"{case.name}[{variant.name}]" if variant else case.name
            name = for_terminal(name).replace("\n", " ").replace("::", ": :")
            item = EvalItem.from_parent(
                self, name=name, case=case, variant=variant, project=self._project
            )
            if not case.enabled:
                item.add_marker(pytest.mark.skip(reason="not enabled"))
            yield item


class EvalItem(pytest.Item):
    """One case. It fails if too few of its attempts pass, or one has no result."""

    def __init__(
        self, *, case: FileCase, variant: Variant | None, project: Project, **options: Any
    ) -> None:
        super().__init__(**options)
        self._case, self._variant, self._project = case, variant, project

    def runtest(self) -> None:
        """Run the case's attempts."""
        builders = self.config.stash.setdefault(_BUILDERS, {})
        if self._project not in builders:
            transaction = self.config.stash[TRANSACTION]
            builders[self._project] = CaseBuilder(self._project, transaction=transaction)
        builder = builders[self._project]
        with builder.without_keys_if_recorded([(self._case, self._variant)]):
            plan = [builder.planned(self._case, self._variant)]
            report = report_for(self.name, plan)
            run_plan(plan, report, builder.options, shows_progress=False)
        if report.interrupted:
            raise KeyboardInterrupt
        (case,) = report.cases
        if not (case.passed or case.excused):
            reason = for_terminal(f"{_count(case)}\n{case.reason}")
            if case.advisory:
                pytest.xfail(f"advisory: {reason}")
            if case.stale and (cause := case.stale[0].cause):
                texts = [(one.path, one.digest, "") for one in case.stale[0].differences]
                # The digests tell one edit from another. The summary has the take's own texts.
                raise CassetteMismatchError(reason, cause=cause, texts=texts)
            pytest.fail(reason, pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        """Where pytest says the case is."""
        return self.path, 0, self.name
