"""Resolves a `model` setting to the function that builds the model."""

import functools
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from ordpool_keras.experiments.presets import BUILT_IN

Builder = Callable[[Any, int], keras.Model]
ModelSource = str | os.PathLike[str] | Builder


def get_model_name(source: ModelSource) -> str:
    """Returns the name that a run records. It has no directory, so that the files can move."""
    if isinstance(source, functools.partial):
        return get_model_name(source.func)
    if callable(source) and not isinstance(source, keras.Model):
        return getattr(source, "__name__", type(source).__name__)
    text = str(source)
    file, _, function = text.rpartition(":")
    is_function = file.endswith(".py") and function.isidentifier()
    if not (is_function or text.endswith(".keras") or text in BUILT_IN):
        raise ValueError(
            "Every run needs a new model, so `model` must be a function of (input_shape, "
            f"num_classes), FILE.py:FUNCTION, a .keras file or one of {', '.join(BUILT_IN)}. "
            f"Received: model={source!r}"
        )
    return Path(text).name


def load_builder(source: ModelSource) -> Builder:
    """Returns the function that `source` names. A Python file may import from its directory."""
    if callable(source):
        return source
    text = os.path.expanduser(source)
    file, function = (text, None) if text.endswith(".keras") else text.rsplit(":", 1)
    if not (path := Path(file)).is_file():
        raise FileNotFoundError(f"`model` must name an existing file. Received: model={text!r}")
    if not function:
        return lambda input_shape, num_classes: load_model(path)
    sys.path.append(str(path.resolve().parent))
    namespace = runpy.run_path(file, run_name=path.stem)
    if not callable(namespace.get(function)):
        defined = [k for k, v in namespace.items() if getattr(v, "__module__", None) == path.stem]
        raise ValueError(f"{path} has no function {function!r}. It defines: {defined}")
    return namespace[function]


def load_model(path: Path, compile: bool = True) -> keras.Model:
    try:
        return keras.saving.load_model(path, compile=compile)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot load {path}. It may come from a newer Keras. If it has custom objects or "
            f"Lambda layers, load it in a FILE.py:FUNCTION. Keras reports: {str(error)[-400:]}"
        ) from error
