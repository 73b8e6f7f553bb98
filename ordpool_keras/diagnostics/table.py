"""Markdown tables, printed a row at a time."""


def print_header(*names: str) -> None:
    print_row(*names)
    print("|---" + "|--:" * (len(names) - 1) + "|")


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def format_milliseconds(seconds: float) -> str:
    """Rounds to three significant digits."""
    return f"{float(f'{seconds * 1000:.3g}'):g}"
