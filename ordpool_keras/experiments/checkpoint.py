"""The state from which a run resumes, in one file that is replaced atomically."""

import dataclasses
import json
import zipfile
from pathlib import Path

import numpy as np

from ordpool_keras.experiments.run_directory import write_arrays


@dataclasses.dataclass
class Checkpoint:
    # The model's and the optimizer's variables, random generators included.
    state: list[np.ndarray] = dataclasses.field(default_factory=list)
    best_state: list[np.ndarray] = dataclasses.field(default_factory=list)
    history: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    # Format 1 holds effective rank weights. Up to format 2, duplicates did not affect the hold-out.
    format: int = 3

    @property
    def epoch_count(self) -> int:
        return max(map(len, self.history.values()), default=0)

    def get_best_epoch(self, monitor: str) -> int:
        """Counts from 1. The last of equal epochs is selected, because accuracy saturates."""
        if monitor == "last":
            return self.epoch_count
        scores = self.history.get(f"validation_{monitor}") or self.history[monitor]
        return self.epoch_count - int((np.argmin if monitor == "loss" else np.argmax)(scores[::-1]))

    def save(self, path: Path) -> None:
        arrays = self.state if self.best_state is self.state else self.state + self.best_state
        header = {"format": self.format, "variables": len(self.state), "history": self.history}
        named_arrays = {f"arr_{index}": array for index, array in enumerate(arrays)}
        write_arrays(path, {"header": json.dumps(header).encode(), **named_arrays})

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        try:
            with np.load(path) as archive:
                header = json.loads(archive["header"].item())
                arrays = [archive[f"arr_{index}"] for index in range(len(archive) - 1)]
        except (EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} is corrupt. Delete it to train from the start.") from error
        count = header["variables"]
        return cls(arrays[:count], arrays[-count:], header["history"], header.get("format", 1))

    def migrate(self, scales: list[float]) -> None:
        """Converts format 1, given the factor by which each variable's layer multiplies it."""
        if self.format == 1:
            self.format = 2
            for arrays in (self.state, self.best_state):
                arrays[:] = [x if s == 1 else x / s for x, s in zip(arrays, scales, strict=True)]
