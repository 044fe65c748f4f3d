"""How many functions loading and planning call for each row. benchmarks/rows.py times them."""

import cProfile

from agentic_test.evals.files.building import CaseBuilder
from agentic_test.evals.files.loading import Loader
from agentic_test.project.settings import find_project


def calls_for(folder, rows):
    lines = "".join(f"r{n},Question {n},answer {n}\n" for n in range(rows))
    (folder / "evals/rows.csv").write_text("id,input,target\n" + lines)
    project = find_project(folder)
    with cProfile.Profile() as profile:
        builder = CaseBuilder(project)
        plan = [builder.planned(case) for case in Loader(project).load_all()]
    assert len(plan) == rows
    return sum(entry.callcount for entry in profile.getstats())


def test_a_row_costs_the_same_however_many_there_are(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").write_text('[tool.agentic-test]\nagent = "html:unescape"\n')
    (tmp_path / "evals").mkdir()
    (tmp_path / "evals/rows.yaml").write_text(
        'tests: [{dataset: rows.csv, expect: {contains: "{{target}}"}}]'
    )
    _, one, few, many = (calls_for(tmp_path, rows) for rows in (1, 1, 11, 101))
    assert many - one < 11 * (few - one)
