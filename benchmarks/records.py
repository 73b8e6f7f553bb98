"""The results format: a JSON Lines file for each study, with a record for each case."""

import json
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Collection
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import keras
import pandas as pd

import ordpool_keras as opk
from ordpool_keras.diagnostics.baseline import describe_backend
from ordpool_keras.experiments.run_directory import write_text

RESULTS = Path(__file__).with_name("results")
_RECORDED_VARIABLES = ("ONEDNN_MAX_CPU_ISA", "TF_NUM_INTRAOP_THREADS", "XLA_FLAGS")

Case = dict[str, Any]


class Record(NamedTuple):
    case: Case
    values: dict[str, Any]  # Durations are in seconds.
    environment: dict[str, Any]


def get_key(case: Case) -> str:
    """Identifies a case. A value that JSON cannot represent is stored as its `str`."""
    return json.dumps(case, default=str, sort_keys=True)


def read_records(path: Path) -> dict[str, Record]:
    lines = path.read_bytes().splitlines() if path.exists() else []
    return {get_key(line["case"]): Record(**line) for line in map(json.loads, lines)}


def add_records(path: Path, records: list[Record], deleted_keys: Collection[str] = ()) -> None:
    """Replaces the file atomically, under a lock, so that processes may share it."""
    options: dict[str, Any] = {"default": str, "ensure_ascii": False, "separators": (",", ":")}
    with filelock.FileLock(path.with_name(".lock")):
        kept = [record for key, record in read_records(path).items() if key not in deleted_keys]
        lines = [json.dumps(record._asdict(), **options) + "\n" for record in (*kept, *records)]
        write_text(path, "".join(lines))


def convert_to_frame(records: list[Record]) -> pd.DataFrame:
    """Returns a row for each record, and a column for each entry of its case and values."""
    return pd.DataFrame([record.case | record.values for record in records])


def get_environment() -> dict[str, Any]:
    cpu_info = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    cpu_name = [*re.findall(r"model name\s*: (.*)", cpu_info), platform.machine()][0]
    extensions = [name for name in ("avx2", "avx512f") if name in cpu_info.split()]
    hardware = [f"{os.cpu_count()} cores of {cpu_name}", *extensions[-1:]]
    if shutil.which("nvidia-smi"):
        command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        hardware += subprocess.check_output(command, text=True).splitlines()
    packages = ("ordpool_keras", "keras", keras.backend.backend(), "numpy")
    return {
        "hardware": ", ".join(hardware),
        "backend": describe_backend(),
        "kernel": opk.kernel_status().implementation,
        "versions": {"python": platform.python_version()}
        | {name.replace("_", "-"): import_module(name).__version__ for name in packages},
        "variables": {name: os.environ[name] for name in _RECORDED_VARIABLES if name in os.environ},
    }
