"""The entry point of the export. It imports the converters only when it is called."""

import importlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import keras

from ordpool_keras.export.plugins import check_format
from ordpool_keras.files import write_atomically


def export_model(
    model: keras.Model,
    filepath: str | os.PathLike[str],
    format: str,
    representative_dataset: Iterable[Any] | None = None,
    *,
    input_signature: Sequence[Any] | None = None,
) -> None:
    """Writes a file that an unmodified runtime runs, and that a plug-in runs on the kernel.

    Requires the TensorFlow backend and the `export` extra.

    Args:
        model: A built model. It is traced with `training=False`.
        filepath: The file to write.
        format: `"litert"` or `"onnx"`.
        representative_dataset: An iterable of input batches, without labels, from which the ranges
            of int8 tensors are calibrated. It makes a LiteRT file full int8, with float32 inputs
            and outputs. A batch is an array, a list of arrays in the order of `model.inputs`, or a
            dictionary by input name. Batches may differ in their unknown sizes.
        input_signature: As for `keras.Model.export`: a list with a `keras.InputSpec`, or a
            structure of them, for each argument of the model. Defaults to the model's
            `keras.Input` tensors.
    """
    check_format(format)
    if (backend := keras.backend.backend()) != "tensorflow":
        raise ValueError(
            "`export_model` requires the TensorFlow backend. Save the model as a `.keras` file, "
            "then run `ordpool export` or load it with KERAS_BACKEND=tensorflow. "
            f"Received: backend={backend!r}"
        )
    if representative_dataset is not None and format != "litert":
        raise ValueError(
            f"`representative_dataset` requires format='litert'. Received: format={format!r}"
        )
    path = Path(filepath)
    if (path.exists() and not path.is_file()) or not path.parent.is_dir():
        raise ValueError(
            "`filepath` must name a regular file in an existing directory. "
            f"Received: filepath={path}"
        )
    from ordpool_keras.export.partition import Partition
    from ordpool_keras.export.signature import get_input_signature

    try:
        converter = importlib.import_module(f"ordpool_keras.export.{format}")
    except ModuleNotFoundError as error:
        message = f"{error}. It comes with an extra: pip install 'ordpool-keras[export]'"
        raise ModuleNotFoundError(message, name=error.name) from error
    partition = Partition(model, get_input_signature(model, input_signature))
    calibration = () if representative_dataset is None else (representative_dataset,)
    content = converter.convert_model(partition, *calibration)
    with write_atomically(path.resolve()) as temporary_path:
        temporary_path.write_bytes(content)
