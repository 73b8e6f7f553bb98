"""Lists the samples of a data set that has one directory for each class."""

import collections
import fnmatch
import mimetypes
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from ordpool_keras.experiments.data.dataset import Dataset
from ordpool_keras.experiments.data.images import IMAGE_SUFFIXES
from ordpool_keras.experiments.data.names import escape_surrogates, match_name, report_unused
from ordpool_keras.experiments.data.sample_files import Listing, get_suffix

MAX_DEPTH = 32
RUN_FILES = {".lock", "results.json", "comparison.json"}  # beside settings.json
MASK_PATTERN = re.compile(r"(?im)[-_. ](?:mask|seg|segmentation|gt)(?:[-_ ]?\d+)?\.\w+$")


def find_samples(root: Path, exclude: Sequence[str] | None) -> tuple[dict[str, str], list[str]]:
    """Returns each sample's real path by its path relative to `root`, and the other files.

    The samples are the images or, if there are none, the `.npy` files.
    """
    found = dict(_walk(os.path.realpath(root), "", (), set()))
    names = [name for name in found if not is_excluded(name, exclude)]
    images = [name for name in names if get_suffix(name) in IMAGE_SUFFIXES]
    samples = {n: found[n] for n in images or names if images or get_suffix(n) == ".npy"}
    return samples, [name for name in found if name not in samples]


def is_excluded(name: str, exclude: Sequence[str] | None) -> bool:
    patterns = [exclude] if isinstance(exclude, str) else exclude or ()
    return any(fnmatch.fnmatch(name.lower(), pattern.lower()) for pattern in patterns)


def _walk(
    directory: str, prefix: str, ancestors: tuple[str, ...], visited: set
) -> Iterator[tuple[str, str]]:
    # Links are followed once for each split and class, the first two components of `prefix`.
    key = (*prefix.split("/")[:2], directory)
    if key in visited or any(Path(path).is_relative_to(directory) for path in ancestors):
        return
    visited.add(key)
    if len(ancestors) > MAX_DEPTH:
        raise ValueError(f"Directories may nest at most {MAX_DEPTH} deep. Received: {directory}")
    entries = {entry.name: entry for entry in os.scandir(directory)}
    if ancestors and "settings.json" in entries and RUN_FILES & entries.keys():
        yield prefix, directory  # a run directory, whose figures are not samples
        return
    for name in sorted(name for name in entries if not name.startswith((".", "__MACOSX"))):
        entry = entries[name]
        path = os.path.realpath(entry) if entry.is_symlink() else entry.path
        if os.path.isdir(path):
            yield from _walk(path, f"{prefix}{name}/", (*ancestors, directory), visited)
        else:
            yield prefix + name, path


def list_directories(root: Path, exclude: Sequence[str] | None) -> Listing:
    """Lists `root/split/class/sample` or `root/class/sample`, each file once."""
    samples, unused = find_samples(root, exclude)
    split_directories = _find_split_directories(root, samples, confirmed=exclude is not None)
    depth, rows, unlabelled = int(bool(split_directories)), dict[str, tuple](), []
    for name, path in samples.items():
        *directories, _ = name.split("/")
        if len(directories) <= depth or (depth and directories[0] not in split_directories):
            unlabelled.append("".join(f"{directory}/" for directory in directories[:1]) or name)
            continue
        row = (name, split_directories.get(directories[0], "train"), directories[depth])
        if (first := rows.setdefault(path, row))[1:] != row[1:]:
            raise ValueError(
                f"{first[0]} and {name} in {root} are one file, reached through a link. Remove "
                "the link, or omit it with `exclude` (--exclude)."
            )
    if exclude is None:
        _reject_masks([name for name, *_ in rows.values()], depth)
        reject_unreadable([name for name in unused if "/" in name], samples)
    if not rows:
        raise ValueError(
            f"{root} contains no IDX files, .npz files or class directories. If a table lists the "
            "labels, pass the table's path."
        )
    names, split_names, labels = zip(*rows.values(), strict=True)
    counts = collections.Counter(unlabelled).items()
    notes = report_unused("no labels or split", [f"{n} ({count:,} files)" for n, count in counts])
    notes += report_unused("other files", unused)
    notes += [
        f"The {split} split is {directory}/" for directory, split in split_directories.items()
    ]
    paths = [os.path.join(root, name) for name in names]
    return Listing(
        {"input": paths}, names, list(map(escape_surrogates, labels)), split_names, notes
    )


def _find_split_directories(root: Path, names: Collection[str], confirmed: bool) -> dict[str, str]:
    """Returns the split name of each split directory. Empty if `root` has class directories."""
    nested = {tuple(name.split("/")[:2]) for name in names if name.count("/") > 1}
    # A directory "train" without subdirectories is a class.
    splits = {top: match_name(top) or "" for top in sorted({top for top, _ in nested})}
    if "train" not in splits.values():
        tops = set(map(match_name, {name.split("/")[0] for name in names if "/" in name}))
        if "train" in tops and tops & {"test", "validation"}:
            raise ValueError(f"{root} has split directories, but no class directories in them")
        inner = {match_name(name) for _, name in nested}
        if not confirmed and ("test" in splits.values() or {"train", "test"} <= inner):
            raise ValueError(
                f"{root} has directories named like splits, but no train/CLASS/. Rearrange them, "
                "or pass `exclude=[]` (--exclude) if the top-level directories are the classes."
            )
        return {}
    named = {top: split for top, split in splits.items() if split}
    if len(set(named.values())) < len(named) or (named != splits and "test" not in named.values()):
        raise ValueError(
            f"{root} must have one directory for each split, named like train, val or test. "
            f"Rename the others, or omit them with `exclude` (--exclude). Received: {list(splits)}"
        )
    return named


def _reject_masks(names: Collection[str], class_depth: int) -> None:
    subjects: dict[str, str] = {}
    for name in names:
        other = subjects.setdefault(os.path.splitext(MASK_PATTERN.sub(".", name))[0], name)
        if masks := {"mask", "masks"}.intersection(name.lower().split("/")[class_depth + 1 : -1]):
            finding, pattern = f"{name} seems to be a mask", f"*/{min(masks)}/*"
        elif other != name and len(endings := MASK_PATTERN.findall(f"{other}\n{name}")) < 2:
            finding = f"One of {other} and {name} seems to be a mask or a copy"
            pattern = f"*{endings[0] if endings else os.path.splitext(name)[1]}"
        else:
            continue
        raise ValueError(
            f"{finding}. Omit such files with `exclude`, as in --exclude '{pattern}'. "
            "--exclude without a pattern keeps every image."
        )


def reject_unreadable(unused: Sequence[str], samples: Collection[str]) -> None:
    """Raises for an image of an unsupported type, unless a sample is its converted copy."""
    converted = {os.path.splitext(name)[0] for name in samples}
    for name in unused:
        stem, suffix = os.path.splitext(name)
        is_image = str(mimetypes.guess_type(name)[0]).startswith("image/") or suffix == ".dcm"
        if is_image and stem not in converted:
            raise ValueError(
                f"{name} is an image of an unsupported type. Convert such files to PNG, or omit "
                f"them with `exclude`, as in --exclude '*{suffix}'."
            )


def reject_copied_class(dataset: Dataset) -> None:
    """Raises if most samples of a class are also in other classes, as in a nested copy."""
    labels = np.concatenate([split.labels for split in dataset.splits.values()])
    digests = np.concatenate([split.digests for split in dataset.splits.values()])
    _, first, inverse = np.unique(digests, return_index=True, return_inverse=True)
    conflicting = np.isin(inverse, inverse[labels != labels[first][inverse]])
    copies, totals = np.bincount(labels, conflicting), np.bincount(labels)
    if (copies > totals / 2).any():
        label = np.argmax(copies * (copies > totals / 2))
        raise ValueError(
            f"{dataset.class_names[label]}/ repeats other class directories: {copies[label]:,.0f} "
            f"of its {totals[label]:,} samples are also in another class. Remove it, or omit it "
            "with `exclude` (--exclude)."
        )
