"""Parses a text table into columns."""

import contextlib
import csv
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import clevercsv

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
DIALECT_SAMPLE_LINES = 50

Selector = str | int  # a column's heading, or its number from 1


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    number: int
    heading: str
    cells: Sequence[str]
    lines: Sequence[int]  # each cell's line number

    @property
    def first_value(self) -> str:
        return next(filter(None, self.cells), "")

    def __repr__(self) -> str:
        return f"{self.number} ({self.heading or self.first_value!r})"

    def convert[T](self, function: Callable[[str], T | None], expected: str) -> list[T]:
        """Applies `function` to the cells, and raises for the first that it maps to `None`."""
        values = {}
        for cell in dict.fromkeys(self.cells):
            if (value := function(cell)) is None:
                line = self.lines[self.cells.index(cell)]
                raise ValueError(
                    f"line {line}, column {self}: expected {expected}. Received: {cell!r}"
                )
            values[cell] = value
        return [values[cell] for cell in self.cells]


@contextlib.contextmanager
def name_table_in_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8': {error}") from error
    except (ValueError, csv.Error, clevercsv.Error) as error:
        raise ValueError(f"Cannot read the table {path}: {error}") from error


def read_columns(path: Path, detect_file_names: Callable[[list[str]], list[bool]]) -> list[Column]:
    """Returns the non-empty columns. The first row is the header if it has no file name."""
    lines = [f"{line.strip(' ')}\n" for line in path.read_text("utf-8-sig").split("\n")]
    delimiter = "\t"
    if path.suffix.lower() != ".tsv":
        sample = "".join([line for line in lines if line.strip()][:DIALECT_SAMPLE_LINES])
        # Spaces and bars are common inside cells, so they delimit only in the absence of others.
        candidates = [character for character in ",;\t" if character in sample] or ["|", " "]
        dialect = clevercsv.Detector().detect(sample, delimiters=candidates)
        delimiter = (dialect and dialect.delimiter) or candidates[0]
    reader, rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), {}
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            rows[reader.line_num] = cells
    if not rows:
        raise ValueError("it has no rows")
    first_line, *other_lines = rows
    first, second = rows[first_line], rows[min(other_lines, default=first_line)]
    has_header = not any(detect_file_names(first + second)[: len(first)])
    for line, cells in rows.items():
        # Without a header, a short row may mean that other rows' labels contain the delimiter.
        if any(cells[len(first) :]) or (len(cells) < len(first) and not has_header and first[-1]):
            raise ValueError(
                f"line {first_line} has the cells {first}, but line {line} has {cells}. Delete any "
                f"title above the header, and quote cells that contain {delimiter!r}."
            )
        cells[:] = (cells + [""] * len(first))[: len(first)]
    headings = rows.pop(first_line) if has_header else [""] * len(first)
    columns = enumerate(zip(headings, *rows.values(), strict=True), start=1)
    numbers = list(rows)
    # Without a header, columns are found by position, so an empty one counts unless it trails.
    kept = (
        (i, cells) for i, cells in columns if any(cells if has_header else [*cells, *first[i:]])
    )
    return [Column(number, cells[0], cells[1:], numbers) for number, cells in kept]


def select_columns(
    columns: list[Column], selectors: Selector | Sequence[Selector] | None
) -> list[Column]:
    selected = []
    for selector in [selectors] if isinstance(selectors, str | int) else selectors or ():
        text = str(selector).casefold()
        found = [column for column in columns if column.heading.casefold() == text]
        found = found or [column for column in columns if str(column.number) == text]
        if len(found) != 1:
            raise ValueError(f"expected one column {selector!r}. Received: columns={columns}")
        selected += found
    return selected
