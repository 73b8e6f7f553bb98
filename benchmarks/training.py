"""Trains a study's cases through `experiments.compare`, as users do."""

import zlib
from collections.abc import Callable
from pathlib import Path

from benchmarks.records import Case, get_key
from benchmarks.runner import Context
from ordpool_keras import experiments
from ordpool_keras.experiments.summary import Results


def train_cases(
    context: Context,
    dataset: experiments.Dataset,
    cases: list[Case],
    create_settings: Callable[..., experiments.Settings],
    artifacts: bool = False,
) -> list[tuple[Results, Path]]:
    """Returns the results and the run directory of each case. Interrupted runs resume.

    `create_settings(**case)` returns a case's settings. Cases that differ only in `"seed"` are one
    variant, whose runs share their compiled functions.
    """
    seeds = range(min(c["seed"] for c in cases), max(c["seed"] for c in cases) + 1)
    first_cases = [case | {"seed": seeds.start} for case in cases]
    names = [f"{zlib.crc32(get_key(case).encode()):08x}" for case in first_cases]
    variants = {name: create_settings(**c) for name, c in zip(names, first_cases, strict=True)}
    root = context.output_directory / dataset.name
    if len(variants) == 1:  # `compare` requires two.
        directories = [root / f"{names[0]}-seed{case['seed']}" for case in cases]
        return [
            (experiments.train(dataset, path, create_settings(**case), False, artifacts), path)
            for case, path in zip(cases, directories, strict=True)
        ]
    directory = root / f"{zlib.crc32(''.join(variants).encode()):08x}"
    comparison = experiments.compare(dataset, directory, variants, len(seeds), False, artifacts)
    runs = comparison.runs[dataset.name]
    results = [runs[name][seeds.index(c["seed"])] for name, c in zip(names, cases, strict=True)]
    return [(run, directory / run["directory"]) for run in results]


def convert_to_percent(**fractions: float) -> dict[str, float]:
    return {name: round(100 * float(fraction), 2) for name, fraction in fractions.items()}
