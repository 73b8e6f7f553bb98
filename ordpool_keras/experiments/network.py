"""Builds a user's model, and determines how it is fed and how its outputs are read."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from ordpool_keras import models
from ordpool_keras.experiments import probing
from ordpool_keras.experiments.builders import Builder
from ordpool_keras.experiments.data import Dataset
from ordpool_keras.experiments.inputs import InputSpec, convert_inputs
from ordpool_keras.experiments.presets import Values
from ordpool_keras.models.pooling_choice import create_global_replacement, is_global_pooling
from ordpool_keras.models.swap import replace_layers
from ordpool_keras.private_api.layer_graph import list_sublayers


@dataclasses.dataclass
class Network:
    """An untrained model, possibly compiled, with its input and output conventions."""

    model: keras.Model
    dataset: Dataset
    specs: list[InputSpec]
    output_width: int  # the class count, or 1 for a single score of the second class
    output_type: str = "logits"

    @property
    def takes_present(self) -> bool:
        """Whether the model has one more input than the data set, for the `present` flags."""
        return 1 < len(self.specs) == len(getattr(self.model, "inputs", None) or ()) - 1

    def pack_inputs(self, arrays: Sequence[Any]) -> Any:
        """Arranges the result of `convert_inputs` in the structure that the model takes."""
        arrays = arrays[: len(self.specs) + self.takes_present]
        if isinstance(getattr(self.model, "input", None), dict):
            return dict(zip([*self.dataset.input_names, "present"], arrays, strict=False))
        return arrays[0] if len(arrays) == 1 else list(arrays)

    def get_samples(self) -> list[np.ndarray]:
        """Returns a batch of one or two training samples, in which every input is present."""
        split = self.dataset.train
        rows = [0] if split.present is None else split.present.argmax(0)
        count = 2 if split.lengths is None else 1  # A variable-length sample is not padded.
        batches = [split.get_batch([row, row or 1][:count]) for row in rows]
        batch = batches[0]._replace(inputs=[b.inputs[i] for i, b in enumerate(batches)])
        if batch.present is not None:
            batch.present[:] = True
        return convert_inputs(batch, [spec._replace(scaling="none") for spec in self.specs])

    def encode_targets(self, labels: np.ndarray, loss: Any) -> np.ndarray:
        """Keras' losses take one-hot labels, except the sparse ones. Others get class indices."""
        if labels.ndim == 2 or self.output_width == 1:
            return labels.reshape(len(labels), -1).astype("float32")
        if (name := _get_keras_loss_name(loss)) and "sparse" not in name:
            return (labels[:, None] == np.arange(self.output_width)).astype("float32")
        return labels.astype("int32")

    def replace_pooling(self, pooling: str, verbose: bool) -> None:
        samples = self.pack_inputs(self.get_samples())
        if pooling == "ordinal":
            self.model = models.swap_pooling(self.model, sample_inputs=samples, verbose=verbose)
            return
        if not (layers := list(filter(is_global_pooling, list_sublayers(self.model)))):
            raise ValueError(
                "`pooling` replaces global pooling layers that have one output per channel, but "
                f"{self.model.name!r} has none. Received: pooling={pooling!r}"
            )
        minimum, maximum = probing.measure_range(self.model, samples, layers)
        signed = bool(minimum < -probing.TOLERANCE)
        bounded = not signed and maximum < 1 + probing.TOLERANCE

        def create_replacement(layer: keras.Layer) -> keras.Layer | None:
            if not is_global_pooling(layer):
                return None
            return create_global_replacement(pooling, layer, signed, bounded)

        self.model = replace_layers(self.model, create_replacement, samples)


def build_user_network(builder: Builder, dataset: Dataset, values: Values) -> Network:
    """Builds the model. If it rejects the input shape, a last axis of 1 is added or dropped.

    `(n, a, b)` may be grey images or sequences, and integers `(n, steps)` tokens or a signal.
    """
    candidates = [
        [shape, (*shape, 1)] if len(shape) == 1 else [shape, shape[:-1]][: 1 + (shape[-1] == 1)]
        for shape in dataset.input_shapes
    ]
    messages = [f"{values['model']} does not fit {dataset.name}."]
    for shapes in itertools.product(*candidates):
        input_shape = list(shapes) if len(shapes) > 1 else shapes[0]
        keras.utils.set_random_seed(values["seed"])
        try:
            network = _validate(builder(input_shape, len(dataset.class_names)), dataset, shapes)
            break
        except ValueError as error:
            messages.append(f"With input_shape={input_shape}: {error}")
            cause = error
    else:
        raise ValueError("\n".join(messages)) from cause
    network.output_type = values.get("output_type") or _infer_output_type(network)
    scalings = [values.get("scaling", "none")] * len(shapes)
    if "scaling" not in values:
        arrays, markers = network.get_samples(), range(101, 101 + len(shapes))
        for index, marker in enumerate(markers):
            # Tokens get no marker, so they are never scaled.
            arrays[index] = np.full_like(arrays[index], marker * (arrays[index].dtype == "float32"))
        scalings = probing.infer_scaling(network.model, network.pack_inputs(arrays), markers)
    network.specs = [x._replace(scaling=s) for x, s in zip(network.specs, scalings, strict=True)]
    return network


def _validate(model: Any, dataset: Dataset, shapes: Sequence[tuple]) -> Network:
    if not isinstance(model, keras.Model):
        raise ValueError(f"the function must return a Keras model. Received: {model!r}")
    if getattr(model, "preprocessor", None) is not None:
        raise ValueError(
            "only the model's own `fit` would apply its `preprocessor`. Set that to None, and "
            f"prepend a Rescaling or Normalization layer. Received: {model.preprocessor=}"
        )
    layers, class_count = list_sublayers(model), len(dataset.class_names)
    network = Network(model, dataset, [InputSpec(shape) for shape in shapes], class_count)
    embeds = any(isinstance(layer, keras.layers.Embedding) for layer in layers)
    for index, (shape, array) in enumerate(zip(shapes, network.get_samples(), strict=False)):
        tokens = embeds and len(shape) <= 2 and not (array % 1).any()
        dtype = "int32" if tokens else "float32"
        network.specs[index] = InputSpec(shape, dtype, absent_length=array.shape[1])
    samples = network.pack_inputs(network.get_samples())
    declared = keras.tree.flatten(getattr(model, "inputs", None) or samples)
    if [len(x.shape) for x in declared] != [x.ndim for x in keras.tree.flatten(samples)]:
        raise ValueError(f"the model takes inputs of shape {[tuple(x.shape) for x in declared]}")
    outputs = model(samples)
    widths = (1, 2) if class_count == 2 and not dataset.multi_label else (class_count,)
    if tuple(getattr(outputs, "shape", ())[1:]) not in [(width,) for width in widths]:
        raise ValueError(
            f"the model must return one tensor of shape (batch, {class_count}). "
            f"Received: {keras.tree.map_structure(lambda y: (None, *y.shape[1:]), outputs)}"
        )
    network.output_width = outputs.shape[1]
    if getattr(model, "binary", False) and network.output_width > 1 and not dataset.multi_label:
        raise ValueError("several binary heads require `multi_label`. Received: multi_label=False")
    softmax = outputs.shape[1] > 1 and np.allclose(probing.to_numpy(outputs).sum(1), 1)
    categorical = "categorical" in _get_keras_loss_name(getattr(model, "loss", None))
    if dataset.multi_label and (softmax or categorical):
        raise ValueError(
            "`multi_label` requires sigmoid units or logits, and a binary loss. "
            f"Received: {'softmax outputs' if softmax else 'a categorical loss'}"
        )
    first = next((x for x in layers if x.weights and not isinstance(x, keras.Model)), None)
    grey_image = len(shapes[0]) > 2 and shapes[0][-1] == 1
    if grey_image and isinstance(first, keras.layers.Dense) and first.kernel.shape[0] == 1:
        raise ValueError("its first Dense layer would see one value at a time")
    return network


def _infer_output_type(network: Network) -> str:
    """Probabilities stay from 0 to 1 for any weights, or are declared by the compiled loss."""
    model = network.model
    if isinstance(model, models.GuideBPModel):
        return "logits"
    minimum, maximum = probing.measure_range(model, network.pack_inputs(network.get_samples()))
    if -probing.TOLERANCE < minimum < maximum < 1 + probing.TOLERANCE:
        return "probabilities"
    loss = keras.tree.flatten(getattr(model, "loss", None))[0]
    config = loss.get_config() if isinstance(loss, keras.Loss) else {}
    if "crossentropy" not in _get_keras_loss_name(loss) or config.get("from_logits"):
        return "logits"
    if "categorical" in _get_keras_loss_name(loss):
        raise ValueError(
            "The compiled loss expects probabilities, but the outputs are not from 0 to 1. Compile "
            f"with `from_logits=True`, or set `output_type`. Received: loss={loss!r}"
        )
    return "probabilities"


def _get_keras_loss_name(loss: Any) -> str:
    """Returns the lower-case name of one of Keras' own losses, and `""` for any other."""
    loss = keras.losses.get(keras.tree.flatten(loss)[0])
    origin = loss if hasattr(loss, "__name__") else type(loss)
    return origin.__name__.lower() if origin.__module__.startswith("keras.") else ""
