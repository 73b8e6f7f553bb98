"""The differences between the builds on Linux and on macOS."""

import os
import re
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class System(NamedTuple):
    link_flags: tuple[str, ...]
    # A shim refers to the library by this name, which resolves to whichever build is loaded.
    soname_flag: str
    describe_processor: Callable[[], str]
    count_cores: Callable[[], int | None]


def _read_linux_cpu_features() -> str:
    features = re.search(r"^(flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text(), re.M)
    return features[0] if features else ""


def _read_macos_cpu_model() -> str:
    return subprocess.check_output(
        ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True
    )


# By `sys.platform`.
SYSTEMS = {
    "linux": System(
        ("-shared", "-s", "-pthread", "-Wl,--no-undefined"),
        "-Wl,-soname,libordpool.so",
        _read_linux_cpu_features,
        lambda: len(os.sched_getaffinity(0)),
    ),
    "darwin": System(
        ("-dynamiclib",),
        "-Wl,-install_name,@rpath/libordpool.dylib",
        _read_macos_cpu_model,
        os.cpu_count,
    ),
}
