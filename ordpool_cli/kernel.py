"""The commands `info`, `build`, `bench` and `demo`."""

import argparse
import os
from pathlib import Path
from typing import Any


def register(commands: Any) -> None:
    info = commands.add_parser("info", help="print which implementation is in use, and why")
    info.set_defaults(run=_print_info)

    build = commands.add_parser("build", help="compile the kernel now, even if that failed before")
    build.add_argument(
        "--cuda-arch",
        action="append",
        metavar="sm_NN",
        help="add CUDA code for this architecture, also without a GPU; may be repeated",
    )
    build.set_defaults(run=_build_kernel)

    bench = commands.add_parser("bench", help="time ordinal pooling against its baselines")
    bench.add_argument("--only", default="", metavar="TEXT", help="rows whose name contains TEXT")
    bench.set_defaults(run=_run_benchmark)

    demo = commands.add_parser("demo", help="train on digits with ordinal and with max pooling")
    demo.add_argument("--epochs", type=int, default=20, help="default: %(default)s")
    demo.add_argument(
        "--out", type=Path, default="ordpool-demo.png", help="the heat map (default: %(default)s)"
    )
    demo.set_defaults(run=_run_demo)


def _print_info(args: argparse.Namespace) -> None:
    import keras

    from ordpool_keras import __version__, kernel_status

    print(f"ordpool-keras {__version__}, Keras {keras.__version__} on {keras.backend.backend()}")
    print(f"kernel: {kernel_status()}")


def _build_kernel(args: argparse.Namespace) -> None:
    from ordpool_keras.native import library, self_check

    files = library.build_kernel(args.cuda_arch, retry=True)
    self_check.clear_crashed_checks(files)
    print(files.library)


def _run_benchmark(args: argparse.Namespace) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # `ordpool gpu-check` times the GPUs.
    from ordpool_keras.diagnostics import bench

    bench.run(args.only)


def _run_demo(args: argparse.Namespace) -> None:
    from ordpool_keras.experiments.demo import run

    run(args.epochs, args.out)
