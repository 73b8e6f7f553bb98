"""Interprets and reports the names of files, array keys, columns, labels and groups."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal

SPLIT_PATTERNS = {
    "train": r"train(ing)?(set|data)?",
    "validation": r"(val|valid|validation|dev)(set|data)?",
    "test": r"test(ing)?(set|data)?|t10k",
}
NUMBER = re.compile(r"[-+]?[0-9]*\.?[0-9]+")


def split_words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def match_name(name: str, patterns: Mapping[str, str] = SPLIT_PATTERNS) -> str | None:
    """Returns the key whose pattern matches a word of `name`, if exactly one does."""
    words = split_words(name)
    keys = [key for key in patterns if any(re.fullmatch(patterns[key], word) for word in words)]
    return keys[0] if len(keys) == 1 else None


def require_one_spelling(names: Iterable[str], kind: str) -> None:
    """Raises for two names that differ only in case, spacing or the notation of a number."""
    spellings: dict[object, str] = {}
    for name in names:
        text = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split())
        other = spellings.setdefault(Decimal(text) if NUMBER.fullmatch(text) else text, name)
        if other != name:
            raise ValueError(f"{other!r} and {name!r} would be two {kind}s. Use one spelling.")


def report_unused(kind: str, names: Sequence[object]) -> list[str]:
    """Returns a note that lists `names`, or no note if there are none."""
    shown = ", ".join([*map(str, names[:8]), "..."][: len(names)])
    return [escape_surrogates(f"Not used, {kind} ({len(names):,}): {shown}")] if names else []


def escape_surrogates(text: str) -> str:
    """Escapes the bytes of a file name that are not UTF-8, so that it can be printed."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
