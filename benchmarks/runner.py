"""What a study declares, and the loop that measures its cases."""

import dataclasses
import fnmatch
import itertools
import os
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import keras

from benchmarks import records, studies
from benchmarks.records import Case, Record
from ordpool_keras.diagnostics.timing import time_interleaved

BACKENDS = ("tensorflow", "jax", "torch")
ONE_THREAD = {"TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "1"}


@dataclasses.dataclass(frozen=True)
class Context:
    """The options of `python -m benchmarks run`."""

    results_directory: Path = records.RESULTS
    data_directory: Path = Path("data")
    output_directory: Path = Path("runs")
    seconds: float | None = None

    def get_path(self, study_name: str) -> Path:
        return self.results_directory / f"{study_name}.jsonl"

    def time_calls(self, calls: Mapping[Any, Callable], seconds: float = 1) -> dict[Any, float]:
        return time_interleaved(calls, seconds if self.seconds is None else self.seconds)


@dataclasses.dataclass(frozen=True)
class Study:
    """Cases, the function that measures them, and the tables of their records.

    Attributes:
        name: `MODULE` or `MODULE.NAME`, where `studies/MODULE` lists the study in `STUDIES`.
        cases: Dictionaries of parameters. A list of them is a batch, which is measured together.
            A generator function may replace them; it takes a function that reads the records.
        measure: Takes the context and a case's parameters as keywords, and returns its values.
            For a batch, it takes the context and the pending cases, and returns a list.
        tables: A function from the records' `DataFrame` to `DataFrame` data or Markdown.
            The table has the study's name. In a dictionary of several, each is `STUDY.KEY`.
        is_timing: Whether the tables state the environment, and accept any subset of the cases.
        inputs: Other studies, whose `DataFrame`s are further arguments of tables and figures.
        create_figures: Returns matplotlib figures by name.
        variables: Environment variables to set before the backend starts.
    """

    name: str
    cases: Sequence[Case | list[Case]] | Callable[..., Iterable[Case | list[Case]]]
    measure: Callable[..., Any]
    tables: Callable[..., Any] | Mapping[str, Callable[..., Any]] = dataclasses.field(
        default_factory=dict
    )
    is_timing: bool = True
    inputs: Sequence[str] = ()
    create_figures: Callable[..., Mapping[str, Any]] = lambda *frames: {}
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def get_tables(self) -> dict[str, Callable[..., Any]]:
        if callable(self.tables):
            return {self.name: self.tables}
        return {f"{self.name}.{key}": function for key, function in self.tables.items()}

    def iter_batches(self, context: Context) -> Iterator[tuple[list[Case], bool]]:
        """Yields cases, and whether they were declared as a batch."""

        def read_frame() -> Any:
            stored = records.read_records(context.get_path(self.name))
            return records.convert_to_frame(list(stored.values()))

        for entry in self.cases(read_frame) if callable(self.cases) else self.cases:
            yield (entry, True) if isinstance(entry, list) else ([entry], False)

    def partition_cases(self, context: Context) -> tuple[list[Record], list[Case]]:
        """Returns the records of the declared cases, in their order, and the pending cases."""
        stored = records.read_records(context.get_path(self.name))
        cases = {records.get_key(c): c for batch, _ in self.iter_batches(context) for c in batch}
        pending = [case for key, case in cases.items() if key not in stored]
        return [stored[key] for key in cases if key in stored], pending


def create_grid(**parameters: Iterable[Any]) -> list[Case]:
    """Returns a case for each combination of the parameters' values."""
    combinations = itertools.product(*parameters.values())
    return [dict(zip(parameters, values, strict=True)) for values in combinations]


def create_timer(create_calls: Callable[..., Mapping], seconds: float = 1) -> Callable[..., Any]:
    """Returns a `Study.measure` that times the calls that `create_calls(**case)` returns."""
    return lambda context, **case: context.time_calls(create_calls(**case), seconds)


def load_studies(module_names: Iterable[str] | None = None) -> list[Study]:
    names = module_names or [module.name for module in pkgutil.iter_modules(studies.__path__)]
    return [
        study for name in names for study in import_module(f"{studies.__name__}.{name}").STUDIES
    ]


def load_study(name: str) -> Study:
    module_name = name.partition(".")[0]
    exists = module_name in (module.name for module in pkgutil.iter_modules(studies.__path__))
    by_name = {study.name: study for study in load_studies([module_name] if exists else None)}
    if name not in by_name:
        raise ValueError(f"`study` must be one of {list(by_name)}. Received: study={name!r}")
    return by_name[name]


def run_study(study: Study, context: Context, only: Sequence[str] = (), restart: bool = False):
    """Measures the selected cases that have no record or, with `restart`, all of them.

    A case is selected if it matches a `KEY=GLOB` of `only` for each key. One with a `"backend"`
    is selected only on that backend, and `measure` does not receive that parameter.
    """
    patterns = {"backend": [keras.backend.backend()]}
    for key, _, pattern in (text.partition("=") for text in only):
        patterns.setdefault(key, []).append(pattern)

    def is_selected(case: Case) -> bool:
        case = {"backend": keras.backend.backend()} | case
        return all(
            key in case and any(fnmatch.fnmatchcase(str(case[key]), glob) for glob in globs)
            for key, globs in patterns.items()
        )

    declared = [case for cases, _ in study.iter_batches(context) for case in cases]
    if not any(map(is_selected, declared)):
        raise ValueError(
            f"`only` must select a case for {keras.backend.backend()}, such as {declared[0]}. "
            f"Received: only={only}"
        )
    context.results_directory.mkdir(parents=True, exist_ok=True)
    os.environ.update(study.variables)
    path, environment = context.get_path(study.name), records.get_environment()
    # The outdated records stay until a measurement has succeeded.
    outdated = {k for k, x in records.read_records(path).items() if restart and is_selected(x.case)}
    for cases, is_batch in study.iter_batches(context):
        done = records.read_records(path).keys() - outdated
        if not (pending := [c for c in cases if is_selected(c) and records.get_key(c) not in done]):
            continue
        arguments = [{k: v for k, v in case.items() if k != "backend"} for case in pending]
        if is_batch:
            values = study.measure(context, arguments)
        else:
            values = [study.measure(context, **arguments[0])]
        new_records = [Record(*pair, environment) for pair in zip(pending, values, strict=True)]
        records.add_records(path, new_records, outdated)
        outdated.clear()
        for case, case_values, _ in new_records:
            print(
                f"{' '.join(f'{k}={v}' for k, v in case.items())}: {case_values!s:.200}", flush=True
            )
