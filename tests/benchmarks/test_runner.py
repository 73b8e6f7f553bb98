import keras
import pytest

from benchmarks import records, report
from benchmarks.runner import Context, Study, create_grid, load_study, run_study


@pytest.fixture
def context(tmp_path, monkeypatch):
    monkeypatch.setenv("ORDPOOL_KERAS_KERNEL", "portable")
    return Context(tmp_path)


def create_study(calls, cases=None, failing_size=None):
    def measure_square(context, size):
        if size == failing_size:
            raise KeyboardInterrupt
        calls.append(size)
        return {"square": size**2}

    return Study("squares", cases or create_grid(size=[1, 2, 3]), measure_square, lambda runs: runs)


def test_interrupted_run_resumes(context):
    calls = []
    with pytest.raises(KeyboardInterrupt):
        run_study(create_study(calls, failing_size=3), context)
    assert report.format_tables(create_study(calls), context) == {}
    run_study(create_study(calls), context)
    assert calls == [1, 2, 3]
    assert "| 3    | 9      |" in report.format_tables(create_study(calls), context)["squares"]


def test_restart_repeats_only_selected_cases(context):
    study = create_study(calls := [])
    run_study(study, context, ["size=3", "size=1"])
    run_study(study, context, ["size=[12]"], restart=True)
    assert calls == [1, 3, 1, 2]
    assert [record.values["square"] for record in study.partition_cases(context)[0]] == [1, 4, 9]


def test_failed_restart_keeps_the_records(context):
    run_study(study := create_study([]), context)
    with pytest.raises(KeyboardInterrupt):
        run_study(create_study([], failing_size=1), context, restart=True)
    assert not study.partition_cases(context)[1]


def test_case_of_another_backend_stays_pending(context):
    study = create_study([], create_grid(backend=[keras.backend.backend(), "other"], size=[2]))
    run_study(study, context)
    assert study.partition_cases(context)[1] == [{"backend": "other", "size": 2}]


def test_batch_receives_only_pending_cases(context):
    def measure_batch(context, cases):
        return [{"batch_size": len(cases)}] * len(cases)

    study = Study("batched", [create_grid(size=[1, 2, 3])], measure_batch)
    run_study(study, context, ["size=2"])
    run_study(study, context)
    assert list(report.read_frames(study, context)[0].batch_size) == [2, 1, 2]


def test_timing_table_states_the_recorded_environment(context):
    run_study(study := create_study([]), context)
    environment = study.partition_cases(context)[0][0].environment
    assert environment == records.get_environment()
    assert environment["versions"]["keras"] == keras.__version__
    caption = f"Measured on {environment['hardware']}, {environment['backend']}."
    assert report.format_tables(study, context)["squares"].endswith(caption)


@pytest.mark.parametrize("only", ["size=4", "unknown=1", "1"])
def test_empty_selection_raises_value_error(context, only):
    with pytest.raises(ValueError, match="Received: only="):
        run_study(create_study([]), context, [only])


def test_unknown_study_raises_value_error():
    with pytest.raises(ValueError, match=r"'swap.fusion'.* Received: study='swap.typo'"):
        load_study("swap.typo")
