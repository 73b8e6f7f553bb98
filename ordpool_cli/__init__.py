"""The `ordpool` command. Imports the library only to run a command, so that help is instant."""

import argparse
import os
from collections.abc import Sequence

from . import experiments, export, gpu, kernel


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="ordpool", description="Ordinal pooling and GuideBP for Keras."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (kernel, gpu, experiments, export):
        module.register(commands)
    args = parser.parse_args(argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    try:
        return args.run(args) or 0
    except (ValueError, OSError, ImportError) as error:
        parser.exit(1, f"ordpool: error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "ordpool: interrupted\n")
