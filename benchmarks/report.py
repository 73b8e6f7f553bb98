"""Formats records as tables, and writes them between the markers in the manual."""

import re
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from benchmarks import records
from benchmarks.runner import Context, Study, load_studies, load_study
from ordpool_keras.experiments.tables import format_markdown

PROJECT = Path(__file__).parents[1]
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]
TABLE_BLOCK = re.compile(r"(<!-- table ([\w.]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def format_ratios(actual: pd.Series, baseline: pd.Series) -> pd.Series:
    return (actual / baseline).map("{:.2f}×".format)


def pivot_cells(index: Mapping[str, pd.Series], headings: pd.Series, cells: pd.Series):
    """Returns the `index` columns, and a column of `cells` for each of `headings`, unsorted."""
    frame = pd.DataFrame({**index, "heading": headings, "cell": cells})
    return frame.pivot_table("cell", list(index), "heading", "first", sort=False).reset_index()


def read_frames(study: Study, context: Context, allow_partial: bool = False) -> list[pd.DataFrame]:
    """Returns the records of `study` and of its inputs, or nothing if any case is pending."""
    partitions = [x.partition_cases(context) for x in (study, *map(load_study, study.inputs))]
    if not (allow_partial and study.is_timing) and any(pending for _, pending in partitions):
        return []
    return [records.convert_to_frame(recorded) for recorded, _ in partitions]


def format_tables(study: Study, context: Context, allow_partial: bool = False) -> dict[str, str]:
    frames, tables = read_frames(study, context, allow_partial), {}
    for name, create_table in study.get_tables().items() if frames else ():
        if not isinstance(table := create_table(*frames), str):
            if (table := pd.DataFrame(table).fillna("").astype(str)).empty:
                continue
            table = format_markdown(list(table), table.to_numpy().tolist())
        if study.is_timing:
            environments = [record.environment for record in study.partition_cases(context)[0]]
            descriptions = ("{hardware}, {backend}".format_map(x) for x in environments)
            table += f"\n\nMeasured on {'; '.join(dict.fromkeys(descriptions))}."
        tables[name] = table
    return tables


def insert_tables(text: str, tables: Mapping[str, str]) -> str:
    """Replaces the content of each `TABLE_BLOCK` that `tables` names."""
    return TABLE_BLOCK.sub(
        lambda block: (
            f"{block[1]}\n{tables[block[2]]}\n\n{block[3]}" if block[2] in tables else block[0]
        ),
        text,
    )


def write_report() -> None:
    context = Context()
    for study in load_studies():
        if not (frames := read_frames(study, context)):
            print(f"Skipped {study.name}, which has pending cases.")
            continue
        tables = format_tables(study, context)
        for page in PAGES:
            page.write_text(insert_tables(page.read_text("utf-8"), tables), "utf-8")
        for name, figure in study.create_figures(*frames).items():
            figure.savefig(PROJECT / f"docs/figures/{name}.png")
