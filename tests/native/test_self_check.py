"""The self-check, on the compiled library with injected faults."""

import signal

import pytest

import ordpool_cli
import ordpool_keras as opk
from ordpool_keras.native import library, selection, self_check
from ordpool_keras.native.bindings import get_binding
from ordpool_keras.native.build import cuda
from ordpool_keras.native.check_cases import CASES
from tests.support import start_python

pytestmark = pytest.mark.usefixtures("kernel", "fresh_selection")


def reset_selection(monkeypatch):
    monkeypatch.setattr(selection, "_selection", selection._Selection())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.tensorflow
def test_wrong_gradient_disables_the_kernel(kernel, monkeypatch, case):
    run = kernel.run_both_passes

    def corrupt_gradient(mode, windows, operands, output_grad):
        outputs, gradients = run(mode, windows, operands, output_grad)
        return outputs, gradients._replace(inputs=gradients.inputs[:, ::-1])

    monkeypatch.setattr(self_check, "CASES", [case])
    monkeypatch.setattr(kernel, "run_both_passes", corrupt_gradient)
    with pytest.warns(RuntimeWarning, match=f"self-check failed on '{case.name}' eagerly"):
        assert opk.kernel_status().implementation == "portable"


@pytest.mark.tensorflow
def test_mode_that_never_calls_the_kernel_is_disabled(kernel, monkeypatch):
    set_enabled = kernel.set_enabled
    monkeypatch.setattr(kernel, "set_enabled", lambda mode, _: set_enabled(mode, False))
    with pytest.warns(RuntimeWarning, match="Expected 2 native kernel calls, got 0"):
        assert list(opk.kernel_status().faults) == ["in a graph", "under XLA"]


@pytest.mark.tensorflow
def test_xla_failure_disables_only_xla_and_is_retried(kernel, monkeypatch):
    run, modes = kernel.run_both_passes, set()

    def fail_under_xla(mode, *arguments):
        modes.add(mode)
        if mode == "under XLA":
            raise RuntimeError("libdevice not found")
        return run(mode, *arguments)

    monkeypatch.setattr(kernel, "run_both_passes", fail_under_xla)
    for expected_modes in (set(get_binding().EXECUTION_MODES), {"under XLA"}):
        reset_selection(monkeypatch), modes.clear()
        with pytest.warns(RuntimeWarning, match="libdevice"):
            status = opk.kernel_status()
        assert (status.implementation, list(status.faults), modes) == (
            "native",
            ["under XLA"],
            expected_modes,
        )


def test_all_cases_are_checked_once_per_driver_version(monkeypatch):
    checks = []
    monkeypatch.setattr(self_check, "_check_case", lambda kernel, mode, case: checks.append(case))
    for driver, expected in (("12040", CASES), ("12040", ()), ("12080", CASES)):
        reset_selection(monkeypatch), checks.clear()
        monkeypatch.setattr(cuda, "get_driver_version", lambda driver=driver: driver)
        assert opk.kernel_status().implementation == "native"
        assert set(checks) == set(expected)


@pytest.mark.integration
@pytest.mark.tensorflow
def test_crashed_check_is_not_repeated_until_ordpool_build(monkeypatch):
    code = """
        import ctypes, pathlib, sys
        from ordpool_keras.native import c_api, library, self_check
        self_check._check_case = lambda *_: ctypes.string_at(0)
        files = library.KernelFiles(*map(pathlib.Path, sys.argv[1:]))
        self_check.check_and_enable_modes(files, c_api.Device.CPU)
    """
    process = start_python(code, *library.build_kernel())
    process.communicate()
    assert process.returncode == -signal.SIGSEGV
    with pytest.warns(RuntimeWarning, match="previous self-check .* crashed .*ordpool build"):
        assert opk.kernel_status().implementation == "portable"
    assert ordpool_cli.main(["build"]) == 0
    reset_selection(monkeypatch)
    assert opk.kernel_status().implementation == "native"
