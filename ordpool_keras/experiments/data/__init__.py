"""Readers for classification data. Of the rest of `experiments`, they import only `extra`."""

from ordpool_keras.experiments.data.dataset import Dataset
from ordpool_keras.experiments.data.loading import load_dataset
from ordpool_keras.experiments.data.names import escape_surrogates
from ordpool_keras.experiments.data.new_samples import read_samples
from ordpool_keras.experiments.data.partition import draw_hold_out
from ordpool_keras.experiments.data.split import Batch, Split
from ordpool_keras.experiments.data.storage import is_ragged

__all__ = [
    "Batch",
    "Dataset",
    "Split",
    "draw_hold_out",
    "escape_surrogates",
    "is_ragged",
    "load_dataset",
    "read_samples",
]
