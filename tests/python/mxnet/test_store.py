"""Runs the functions of checks.py and sparse_checks.py, in as few jobs as they allow."""

import functools
import re
from pathlib import Path

import pytest

HERE = Path(__file__).parent

# The launcher's flags, and the checks. All jobs but the first end in a failure, on purpose.
JOBS = {
    "first": (
        ["-s", "2", "--all-roles"],
        [
            "fixtures_resume",
            "save_and_roll_back",
            "a_folder_is_saved_over_and_kept",
            "mxnet_reads_our_states_and_we_read_its",
            "a_schedule_that_pickle_refuses",
            "wrong_states_are_refused_and_change_nothing",
            "scripts_end_as_without_a_store",
            "one_workers_edit_holds_for_all",
            "one_workers_edit_holds_with_the_optimizer_on_the_workers",
            "edits_that_cant_hold_are_refused",
            "parameters_that_could_be_confused_are_refused",
            "workers_in_different_buckets",
            "clipping_with_a_layer_that_some_skip",
            "keys_go_with_their_trainer",
            "optimizers_match_mxnets",
            "async_nag_runs_on_the_servers",
            "learning_rates_arrive",
            "multi_precision_keeps_small_steps",
            "a_new_optimizer_starts_afresh",
            "other_optimizers_run_on_the_workers",
            "modules_that_update_themselves_stay_together",
            "lists_of_keys_and_devices",
            "numpy_arrays",
            "requests_are_in_flight_together",
            "the_contract_of_mxnets_store_holds",
            "the_store_is_one_of_mxnets",
            "ctrl_c_ends_a_wait",
            "forking_with_requests_pending",
            "two_bit_compression",
            "bf16_compression",
            "async_workers_dont_wait",
            "async_module_learns",
            "no_worker_trains_alone",
            "mistakes_are_named",
            "sparse_keys_match_mxnets_optimizers",
            "optimizers_change_on_a_key",
            "a_sparse_sum_replaces_the_value",
            "forms_of_row_sparse_pull",
            "a_table_costs_only_its_rows",
            "random_optimizers_leave_the_workers_together",
            "settings_that_differ_once_leave_the_workers_together",
            "the_nodes_checkpoints_have_the_workers_values",
            "a_sparse_weight_steps_in_the_trainers_order",
            "a_sparse_weight_never_starts_from_the_rows_last_pulled",
            "sparse_mistakes_are_named",
            "a_first_batch_may_skip_a_table",
            "a_float16_table_rolls_back_with_its_master_copy",
            "sparse_scripts_end_as_without_a_store",
            "an_edit_of_a_sparse_weight_waits_for_the_step",
            "sparse_states_pass_to_mxnet_and_back",
            "async_sparse_module_keeps_the_others_steps",
            "a_step_without_a_worker_that_left_fails",
        ],
    ),
    "resumed": (
        ["-s", "1", "--transport", "tcp"],
        ["resume_in_a_new_job", "workers_that_disagree_fail"],
    ),
    "module": (
        ["-s", "1"],
        [
            "module_states",
            "a_restore_reaches_the_weights_and_keeps_the_settings",
            "a_lost_worker_fails_what_reads_the_weights",
        ],
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checks")


@pytest.fixture(scope="module")
def finished(launch, folder):
    @functools.cache
    def run(name):
        if name == "resumed":
            run("first")
        flags, checks = JOBS[name]
        return launch(HERE / "checks.py", folder, *checks, flags=flags)

    return run


@pytest.mark.parametrize(("job", "check"), [(job, c) for job in JOBS for c in JOBS[job][1]])
def test_check(finished, folder, job, check):
    output = finished(job).stdout
    reports = [path.read_text() for path in folder.glob(f"{check}.?")]
    assert reports == ["", ""], "".join(reports) or output


def test_every_role_runs_the_program_and_ends_well(finished):
    assert finished("first").returncode == 0, finished("first").stdout
    assert finished("first").stdout.count("Traceback") == 0, finished("first").stdout


@pytest.mark.parametrize("job", ["resumed", "module"])
def test_a_failed_step_fails_the_job_even_if_caught(finished, job):
    assert finished(job).returncode == 1, finished(job).stdout


def test_an_uncaught_error_ends_the_job_with_its_message(launch, tmp_path):
    check = "an_uncaught_error_with_a_round_pending"
    job = launch(HERE / "checks.py", tmp_path, check, flags=["-s", "1"])
    assert job.returncode == 1, job.stdout
    assert re.search(r"\[scheduler.*worker 0.*a bug in the script", job.stdout), job.stdout
