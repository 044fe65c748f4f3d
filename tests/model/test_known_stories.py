"""Scenarios that once broke a promise, or that the short random search might not reach.

Each step checks the promises, and raises if one is broken.
"""

import pytest
from model.steps import AddTest, Branch, Edit, Merge, Prune, Rename, Run
from model.world import BrokenMcpServer, Kill, Outage, OutOfMoney, WrongAnswer

pytestmark = pytest.mark.slow


@pytest.fixture
def play(player):
    """Plays the steps. Every story ends with good recordings, so no check was idle."""

    def play(parts, *steps):
        scenario = player.play(parts.split(), steps)
        units = scenario.project.units()
        assert {unit for unit in units if scenario.replay[unit].good} == units, str(scenario.replay)

    return play


def test_recording_one_folder_keeps_the_other(play):
    play("session", Run("auto"), Run("record", only="billing"))


def test_an_outage_under_xdist_keeps_a_fixture_and_its_tests(play):
    outage = Outage(429, "discount", lasting=True)
    play("module", Run("auto"), Run("record", xdist=True, trouble=outage))


def test_an_outage_that_the_application_catches_replaces_nothing(play):
    outages = [Outage(status, "invoice") for status in (401, 409, 498, 499, 503)]
    play("forgiving", Run("auto"), *(Run("record", trouble=outage) for outage in outages))


def test_a_first_recording_fails_if_the_application_catches_an_outage(play):
    play("forgiving module", Run("auto", trouble=Outage(503, "invoice")), Run("auto"))


def test_a_killed_run_keeps_a_fixture_and_its_tests(play):
    kills = [Kill(signal, "invoice") for signal in ("SIGINT", "SIGTERM", "SIGKILL")]
    play("module", Run("auto"), *(Run("record", trouble=kill) for kill in kills))


def test_a_failed_update_keeps_the_recordings_of_the_old_prompt(play):
    update = Run("update", trouble=WrongAnswer("invoice"))
    play("session", Run("auto"), Edit("prompt"), update, Edit("prompt"))


def test_a_repaired_mcp_server_is_recorded(play):
    play("mcp", Run("auto", trouble=BrokenMcpServer()), Run("auto"))


def test_a_renamed_module_keeps_its_fixture(play):
    play("module recorded-service", Run("auto"), Rename("billing"), Prune())


def test_a_mask_drops_nothing_from_the_shared_file(play):
    play("shared mask", Run("auto"))


def test_two_branches_add_to_the_shared_file(play):
    play("shared", Run("auto"), Merge(AddTest("export", "billing"), AddTest("gift", "shipping")))


def test_an_outage_keeps_the_set_up_of_evals_and_their_takes(play):
    play(
        "evals session secret recorded-service",
        Run("auto"),
        Run("record", trouble=Outage(503, "invoice")),
    )


def test_a_lenient_gate_fails_without_results_and_a_spent_budget_loses_no_take(play):
    troubles = [Outage(503, "invoice"), OutOfMoney(3)]
    runs = [Run("record", trouble=trouble) for trouble in troubles]
    play("evals dataset lenient session shared recorded-sync", Run("auto"), *runs)


def test_evals_that_are_stopped_leave_their_report(play):
    play("evals", Run("auto"), Run("record", trouble=Kill("SIGTERM", "invoice")))


def test_a_word_in_a_list_cell_fails_its_row(play):
    play("evals dataset", Run("auto", trouble=WrongAnswer("route")), Run("record"))


def test_branches_of_evals_touch_nothing(play):
    branches = [Branch(way, "route") for way in ("sweep", "frozen", "inject")]
    play("evals session secret recorded-service", Run("auto"), *branches)


def test_an_agent_that_acts_in_code_after_an_approval_and_reads_an_image(play):
    parts = "evals dataset code approval image recorded-service recorded-raising"
    play(parts, Run("auto"), Edit("prompt"), Run("update"), Branch("sweep", "route"))


def test_a_sweep_under_pytest_touches_nothing(play):
    play("module secret recorded-service", Run("auto"), Branch("sweep", "route"))


def test_an_edited_tool_is_stale_until_it_is_updated(play):
    play("recorded-sync recorded-stateful", Run("auto"), Edit("tools"), Run("update"))


def test_tools_that_run_again_or_in_every_replay(play):
    play("recorded-service run-stateful mcp", Run("auto"), Run("update", rerun_tools=True))


def test_an_outage_in_a_fixtures_teardown_is_no_failure_of_its_last_test(play):
    outage = Outage(500, "shipping-package/teardown", early=True)
    play("package recorded-sync", Run("auto", trouble=outage), Run("auto"))


def test_the_take_of_a_renamed_case_does_not_hold_up_new_set_up(play):
    outage = Outage(499, "discount")
    play("evals recorded-service session", Run("auto", trouble=outage), Rename("route"))


def test_the_teardown_of_a_fixture_that_has_caught_a_miss_touches_nothing(play):
    outage = Outage(401, "billing-module/set-up")
    play("forgiving mcp module", Run("auto", trouble=outage), Run("record"))


def test_a_tool_of_run_tools_hands_over_its_result_in_a_teardown_too(play):
    play("function run-service secret", Run("auto"))


def test_no_tool_is_recorded_after_set_up_that_was_only_replayed(play):
    play("module recorded-stateful", Run("auto", xdist=True), Run("record", only="invoice"))
