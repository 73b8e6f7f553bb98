"""Runs the studies, and writes the manual's tables. See docs/running-benchmarks.md."""

import argparse
from pathlib import Path

from benchmarks import records, report, runner


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="list the studies, with their counts of recorded cases")
    commands.add_parser("report", help="write the manual's tables and figures")
    run = commands.add_parser("run", help="measure the cases that have no record")
    run.add_argument("study")
    run.add_argument("--only", nargs="+", default=[], metavar="KEY=GLOB", help="select cases")
    run.add_argument("--restart", action="store_true", help="replace the existing records")
    run.add_argument("--seconds", type=float, help="the minimum duration of each timing")
    run.add_argument("--data", type=Path, default="data", help="the directory of the data sets")
    run.add_argument("--out", type=Path, default="runs", help="for training runs and model files")
    run.add_argument("--results", type=Path, default=records.RESULTS, help="for the records")
    options = parser.parse_args(arguments)

    if options.command == "report":
        report.write_report()
    elif options.command == "list":
        for study in runner.load_studies():
            recorded, pending = study.partition_cases(runner.Context())
            print(f"{study.name:24}{len(recorded):5} of {len(recorded) + len(pending)}")
    else:
        study, output_directory = runner.load_study(options.study), options.out / options.study
        context = runner.Context(options.results, options.data, output_directory, options.seconds)
        runner.run_study(study, context, options.only, options.restart)
        print(*report.format_tables(study, context, allow_partial=True).values(), sep="\n\n")


if __name__ == "__main__":
    main()
