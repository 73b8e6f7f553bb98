"""Observes an untrained model's behaviour by calling it on a few samples."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from ordpool_keras.private_api.layer_graph import list_children, list_sublayers

SCALING_NAME = "pixel_scaling"  # of the layer that a run prepends
INPUT_GAINS = (1, 1, -0.01, -0.01, 1, 1, 1e-4, 1e-4)  # Raw values may saturate a sigmoid.
TOLERANCE = 1e-2  # for rounding in half precision
# Operations that interpret raw values. So does every augmentation layer that has a `value_range`.
_RAW_VALUE_OPERATIONS = {"Rescaling", "Normalization", "Lambda", "Masking", "Equal", "NotEqual"}
_RAW_VALUE_OPERATIONS |= {"Greater", "GreaterEqual", "Less", "LessEqual"}


def to_numpy(tensor: Any) -> np.ndarray:
    return keras.ops.convert_to_numpy(keras.ops.cast(tensor, "float32"))


@contextlib.contextmanager
def ignore_mask_warnings() -> Iterator[None]:
    """Keras warns for every model that pools a masked input, because its output has no mask."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Layer .* was passed an input with a mask")
        yield


def perturb_weights(model: keras.Model, draw: int = 0) -> keras.StatelessScope:
    """Adds noise to the biases and scales, as training might. Odd draws negate the previous one."""
    random = np.random.default_rng(draw // 2)
    mapping = [
        (weight, to_numpy(weight) + (-1) ** draw * random.standard_normal(weight.shape))
        for weight in model.trainable_weights
        if len(weight.shape) < 2
    ]
    return keras.StatelessScope(mapping)


@contextlib.contextmanager
def observe_inputs(operations: Sequence[Any], observe: Callable[[Any, Any], Any]) -> Iterator[None]:
    """Calls `observe(operation, values)` for each positional tensor passed to `operations`."""

    def wrap_call(operation: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for tensor in filter(keras.ops.is_tensor, keras.tree.flatten(args)):
            observe(operation, to_numpy(tensor))
        return call(*args, **kwargs)

    for operation in operations:
        vars(operation)["call"] = functools.partial(wrap_call, operation, operation.call)
    try:
        yield
    finally:
        for operation in operations:
            del vars(operation)["call"]


def measure_range(model: keras.Model, inputs: Any, layers: Sequence[Any] = ()) -> tuple[Any, Any]:
    """Returns the extremes of the outputs, or of the inputs of `layers`, until one is negative."""
    extremes: list[float] = []

    def record_extremes(_: Any, values: np.ndarray) -> None:
        extremes.extend(f(np.nan_to_num(values)) for f in (np.min, np.max))

    for draw, gain in enumerate(INPUT_GAINS):
        scaled = keras.tree.map_structure(lambda x, g=gain: x * g if x.dtype == "f4" else x, inputs)
        with perturb_weights(model, draw), observe_inputs(layers, record_extremes):
            outputs = to_numpy(model(scaled))
        if not layers:
            record_extremes(model, outputs)
        if min(extremes, default=0) < -TOLERANCE:
            break
    return min(extremes, default=0), max(extremes, default=0)


def infer_scaling(model: keras.Model, inputs: Any, markers: Sequence[float]) -> list[str]:
    """Returns each input's scaling: `"standard"` if its raw values reach a layer with weights.

    Each of `inputs` is filled with its marker, by which its unchanged values are recognized. An
    input that the model transforms or interprets first gets `"none"`.
    """
    consumers: dict[float, list[Any]] = {marker: [] for marker in markers}

    def record_consumer(operation: Any, values: np.ndarray) -> None:
        for marker in markers:
            if np.isclose(values, marker).sum() > 0.01 * values.size:
                consumers[marker].append(operation)

    layers = list_sublayers(model)
    operations = [x for layer in layers for x in getattr(layer, "operations", ())]
    with observe_inputs(list(dict.fromkeys(layers + operations)), record_consumer):
        model(inputs)
    return [_choose_scaling(operations) for operations in consumers.values()]


def _choose_scaling(consumers: Sequence[Any]) -> str:
    for operation in consumers:
        kinds = {kind.__name__ for kind in type(operation).__mro__}
        rescales = operation.name.startswith(SCALING_NAME) or hasattr(operation, "value_range")
        if rescales or kinds & _RAW_VALUE_OPERATIONS:
            return "none"
    leaves = [x for x in consumers if isinstance(x, keras.Layer) and not list_children(x)]
    for layer in leaves:
        custom = not type(layer).call.__module__.startswith(("keras.", "ordpool_keras."))
        if custom and (layer.weights or "training" in inspect.signature(layer.call).parameters):
            raise ValueError(
                f"The custom layer {layer.name!r} may expect raw inputs or scaled ones. Set "
                "`scaling` (--scaling) to 'none', 'standard' or 'unit'. Received: scaling=None"
            )
    return "standard" if any(layer.weights for layer in leaves) else "none"
