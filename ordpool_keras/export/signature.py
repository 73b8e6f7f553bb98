"""Determines the shapes, types and names of a model's inputs."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf


def get_input_signature(model: keras.Model, input_signature: Sequence[Any] | None) -> list[Any]:
    """Returns the model's positional arguments, as structures of `tf.TensorSpec`."""
    if not isinstance(model, keras.Model) or not model.built:
        raise ValueError(f"`model` must be a built `keras.Model`. Received: model={model!r}")
    if input_signature is None:
        if not getattr(model, "inputs", None):
            raise ValueError(
                "A model without `keras.Input` tensors requires `input_signature`. "
                f"Received: model={model!r}, input_signature=None"
            )
        input_signature = model.inputs if isinstance(model, keras.Sequential) else [model.input]
    if not isinstance(input_signature, list | tuple):
        raise ValueError(
            "`input_signature` must be a list with one entry for each argument of the model. "
            f"Received: input_signature={input_signature!r}"
        )
    return list(keras.tree.map_structure(_convert_spec, input_signature))


def _convert_spec(spec: Any) -> tf.TensorSpec:
    is_spec = isinstance(spec, keras.InputSpec | keras.KerasTensor | tf.TensorSpec)
    is_dense = not (getattr(spec, "ragged", False) or getattr(spec, "sparse", False))
    if not (is_spec and is_dense and spec.dtype and spec.shape is not None):
        raise ValueError(
            "Each input must be dense, and described by a `keras.InputSpec` or `tf.TensorSpec` "
            f"with a shape and a dtype. Received: input={spec!r}"
        )
    return tf.TensorSpec(spec.shape, spec.dtype, spec.name)
