"""The entries of an eval file that name Python code as `module:function`."""

from agentic_test.errors import SettingsError
from agentic_test.evals.checks.answer import Custom, Text
from agentic_test.evals.checks.check import Check, Resolver
from agentic_test.evals.checks.metrics import Metric, Share
from agentic_test.project.schema import ImportPath


class ImportedCheck(Check):
    """A check, or a function of the run that returns None to pass or the reason to fail."""

    key = "python"
    shorthand = "function"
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
