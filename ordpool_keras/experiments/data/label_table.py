"""Assigns roles to the columns of a table, and lists the samples that it names."""

import collections
import functools
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ordpool_keras.experiments.data.label_cells import parse_labels, parse_names
from ordpool_keras.experiments.data.names import match_name, report_unused, split_words
from ordpool_keras.experiments.data.sample_files import SAMPLE_SUFFIXES, Listing, get_suffix
from ordpool_keras.experiments.data.table import Column, read_columns, select_columns

# The headings that name a role, as lower-case words joined by spaces.
HEADING_PATTERNS = {
    "group": r"groups?( ?(id|name|no|number|index))?",
    "split": r"(.* |data)?split( name)?|partition|is (train|val|test)(ing|id|idation)?( .*)?",
    "label": r"(.* )?(labels?|class|category|target)( .*)?",
}


class FileResolver:
    """Finds the files that cells name. A cell may omit the suffix."""

    def __init__(self, root: Path) -> None:
        self.root, self.list_stems = os.path.abspath(root), functools.cache(_list_stems)

    def resolve(self, cell: str) -> str | None:
        """Returns the path of the one file that `cell` names, or "" for an empty cell."""
        path = cell and os.path.join(self.root, cell.replace("\\", "/"))
        if not path or (get_suffix(path) in SAMPLE_SUFFIXES and os.path.isfile(path)):
            return path
        directory, stem = os.path.split(path)
        paths = self.list_stems(directory).get(stem, [])
        return paths[0] if len(paths) == 1 else None

    def detect_file_names(self, cells: Sequence[str]) -> list[bool]:
        """Flags the cells with a sample's suffix or, if there are none, those that resolve."""
        flags = [get_suffix(cell) in SAMPLE_SUFFIXES for cell in cells]
        return flags if any(flags) else [bool(self.resolve(cell)) for cell in cells]

    def find_file_columns(self, columns: Sequence[Column]) -> list[Column]:
        flags = self.detect_file_names([column.first_value for column in columns])
        return list(itertools.compress(columns, flags))

    def resolve_column(self, column: Column) -> list[str]:
        expected = (
            f"one image or .npy file in {self.root}, or another `image_folder` (--image-folder)"
        )
        return column.convert(self.resolve, expected)


def _list_stems(directory: str) -> dict[str, list[str]]:
    stems = collections.defaultdict(list)
    for name in os.listdir(directory) if os.path.isdir(directory) else ():
        if get_suffix(name) in SAMPLE_SUFFIXES and not name.startswith("."):
            stems[os.path.splitext(name)[0]].append(os.path.join(directory, name))
    return stems


def list_table(
    path: Path, root: Path, selectors: Mapping[str, Any], multi_label: bool, separator: str | None
) -> Listing:
    """Lists a table's samples. `selectors` has the column option of each role."""
    resolver = FileResolver(root)
    columns = read_columns(path, resolver.detect_file_names)
    roles = _assign_roles(columns, selectors, resolver, multi_label and not separator)
    labels, class_names = parse_labels(roles["label"], multi_label, separator)
    groups = parse_names(roles["group"][0], "group") if roles["group"] else None
    split_names = ["train"] * len(labels)
    if roles["split"]:
        split_names = roles["split"][0].convert(match_name, "a split name: train, val or test")
    paths = {c.heading or str(c.number): resolver.resolve_column(c) for c in roles["file"]}
    if len(paths) < len(roles["file"]):
        raise ValueError(f"file columns must differ in heading. Received: {roles['file']}")
    for column, cells in zip(roles["file"], paths.values(), strict=True):
        if not any(cells):
            raise ValueError(f"column {column} names no file")
        # With several inputs, rows of one group may share a file.
        owners = groups if groups and len(paths) > 1 else column.lines
        _require_single_owner(column, cells, owners)
    files = get_row_names(roles["file"])
    listed = {file for cells in paths.values() for file in cells if file}
    siblings = [resolver.list_stems(d).values() for d in sorted(set(map(os.path.dirname, listed)))]
    unlisted = sorted(p for stems in siblings for group in stems for p in group if p not in listed)
    used = [column for selected in roles.values() for column in selected]
    notes = [
        f"Columns: {'; '.join(f'{role} {c}' for role in roles for c in roles[role])}",
        *report_unused("columns", [column for column in columns if column not in used]),
        *report_unused("files that no row names", [os.path.relpath(p, root) for p in unlisted]),
    ]
    return Listing(paths, files, labels, split_names, notes, groups, class_names)


def get_row_names(file_columns: Sequence[Column]) -> list[str]:
    rows = zip(*(column.cells for column in file_columns), strict=True)
    names = [" + ".join(filter(None, row)).replace("\\", "/") for row in rows]
    if "" in names:
        raise ValueError(f"line {file_columns[0].lines[names.index('')]} names no file")
    return names


def _require_single_owner(column: Column, paths: Sequence[str], owners: Sequence[object]) -> None:
    first_rows: dict[str, int] = {}
    for row, path in enumerate(paths):
        first = first_rows.setdefault(os.path.normpath(path), row)
        if path and owners[first] != owners[row]:
            raise ValueError(
                f"lines {column.lines[first]} and {column.lines[row]} both list "
                f"{column.cells[row]!r}. Keep one row or, with several inputs, give them one group."
            )


def _assign_roles(
    columns: list[Column], selectors: Mapping[str, Any], resolver: FileResolver, indicators: bool
) -> dict[str, list[Column]]:
    """Assigns each role by option, else by heading, else by content."""
    roles = {role: select_columns(columns, selector) for role, selector in selectors.items()}

    def get_free() -> list[Column]:
        return [c for c in columns if not any(c in assigned for assigned in roles.values())]

    def find_by_heading(role: str) -> list[Column]:
        pattern = HEADING_PATTERNS[role]
        return [c for c in get_free() if re.fullmatch(pattern, " ".join(split_words(c.heading)))]

    def assign(role: str, candidates: list[Column], required: bool = False) -> None:
        if not roles[role] and (len(candidates) > 1 or (required and not candidates)):
            advice = " For 0/1 columns, select them all." if role == "label" else ""
            raise ValueError(
                f"expected one {role} column among {candidates or columns}. Select it with "
                f"`{role}_column` (--{role}-column).{advice}"
            )
        roles[role] = roles[role] or candidates

    named = resolver.find_file_columns(get_free())
    if not (named or roles["file"]):
        raise ValueError(
            f"no column begins with an image or .npy file in {resolver.root}. Delete any title "
            f"above the header, or set `image_folder` (--image-folder). Received: columns={columns}"
        )
    assign("file", named)
    assign("group", find_by_heading("group"))
    assign("split", find_by_heading("split"))
    labels = find_by_heading("label")
    if not any("x" in split_words(column.heading) for column in get_free()):  # else coordinates
        labels += [c for c in get_free() if "y" in split_words(c.heading) and c not in labels]
    assign("split", [c for c in get_free() if c not in labels + named and _has_splits(c)])
    assign("label", [] if indicators else labels)
    free, last_file = get_free(), roles["file"][-1]
    if indicators:
        roles["label"] = roles["label"] or free
    elif not last_file.heading:
        free = [column for column in free if column.number > last_file.number][:1] or free
    assign("label", free, required=True)
    return roles


def _has_splits(column: Column) -> bool:
    """Whether most cells are split names, so that a misspelt one raises."""
    counts = collections.Counter(column.cells).most_common(20)
    found = [(split, count) for cell, count in counts if (split := match_name(cell))]
    is_majority = sum(count for _, count in found) > len(column.cells) / 2
    return is_majority and ("train" in dict(found) or len(dict(found)) > 1)
