"""The command that checks and times the CUDA kernels."""

import argparse
import importlib.util
import os
from typing import Any

STEPS = ("oracle", "sanitizer", "benchmark", "training")


def register(commands: Any) -> None:
    check = commands.add_parser("gpu-check", help="check and time the CUDA kernels on this GPU")
    check.add_argument(
        "--only", action="append", choices=STEPS, help="run just this step; may be repeated"
    )
    check.set_defaults(run=_run_check)


def _run_check(args: argparse.Namespace) -> int:
    if not importlib.util.find_spec("tensorflow"):
        os.environ.setdefault(
            "KERAS_BACKEND", "jax" if importlib.util.find_spec("jax") else "torch"
        )
    from ordpool_keras.diagnostics import gpu_check

    return 0 if gpu_check.run(args.only or STEPS) else 1
