"""The `ordpool` command's own subcommands, and how it starts."""

import re

import pytest

from ordpool_cli import main
from tests.support import run_python


def test_help_needs_no_keras():
    code = """
        import sys
        sys.modules["keras"] = sys.modules["numpy"] = None
        import ordpool_cli
        ordpool_cli.main(["--help"])
    """
    assert {"info", "build", "bench", "demo", "train", "compare"} <= set(
        run_python(code)[0].split()
    )


def test_info(implementation, capsys):
    assert main(["info"]) == 0
    assert f"kernel: {implementation}" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments",
    [["bench", "--only", "nothing"], ["build", "--cuda-arch", "T4"], ["demo", "--epochs", "-3"]],
)
@pytest.mark.tensorflow
def test_invalid_argument_prints_one_line(arguments, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert arguments[-1] in line


def test_bench_prints_a_row(native, capsys):
    main(["bench", "--only", "global 64×7×7×512"])
    row = r"\| global 64×7×7×512 \| (.+) \| .+ \| max pooling \| (.+) \| (.+) \| (.+)% \|"
    actual, baseline, ratio, memory = map(float, re.search(row, capsys.readouterr().out).groups())
    assert ratio == pytest.approx(actual / baseline, rel=0.02, abs=0.005)
    assert memory > 0


@pytest.mark.integration
def test_demo_learns_and_draws(tmp_path, capsys):
    main(["demo", "--epochs", "12", "--out", str(tmp_path / "new" / "weights.png")])
    accuracies = re.findall(r"([\d.]+) ± ", capsys.readouterr().out)
    assert [float(accuracy) > 85 for accuracy in accuracies] == [True] * 4
    assert (tmp_path / "new" / "weights.png").read_bytes().startswith(b"\x89PNG")
