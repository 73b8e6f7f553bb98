"""Names the extra to install when an import of the experiments fails."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def require_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. It comes with an extra: pip install 'ordpool-keras[experiments]'",
            name=error.name,
        ) from error
