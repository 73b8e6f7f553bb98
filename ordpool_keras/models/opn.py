"""The network of the ordinal pooling paper."""

import os
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from ordpool_keras.models.pooling_choice import create_pooling_layer
from ordpool_keras.tensors import Shape, Tensor

_KEEP_PROBABILITY = 0.98


@keras.saving.register_keras_serializable(package="ordpool_keras")
class ScheduledDropout(keras.layers.Layer):
    """Dropout that keeps a value with probability `0.98 * 0.98 ** (step / decay_steps)`.

    It counts its own training calls in the saved variable `step`, so a resumed run continues.
    """

    def __init__(self, decay_steps: float = 8000, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not decay_steps > 0:
            raise ValueError(f"`decay_steps` must be positive. Received: {decay_steps=}")
        self.decay_steps = decay_steps
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        # Not an integer: TensorFlow places those on the host, where XLA on a GPU cannot read them.
        self.step = self.add_weight(
            name="step",
            shape=(),
            dtype="float32",
            initializer="zeros",
            trainable=False,
            autocast=False,
            aggregation="only_first_replica",
        )

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not training:
            return inputs
        keep_probability = ops.power(_KEEP_PROBABILITY, 1 + self.step / self.decay_steps)
        self.step.assign_add(1)
        noise = keras.random.uniform(ops.shape(inputs), dtype="float32", seed=self.seed_generator)
        scale = ops.cast(noise < keep_probability, "float32") / keep_probability
        return inputs * ops.cast(scale, inputs.dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"decay_steps": self.decay_steps, "seed": self.seed}


def opn_cnn(
    input_shape: Sequence[int] = (28, 28, 1),
    num_classes: int = 10,
    pooling: str = "ordinal",
    decay_steps: float = 8000,
) -> keras.Model:
    """The paper's network: two 5×5 convolutions with 2×2 pooling, then two dense layers.

    Initial values and the decaying dropout follow the author's code.

    Args:
        input_shape: `(height, width, channels)`.
        num_classes: Number of logits.
        pooling: `"ordinal"`, `"max"`, `"average"` or `"location"`.
        decay_steps: Steps in which dropout's keep probability falls by 2%. Shorten it along with
            the training.

    Returns:
        An uncompiled model from images to logits.
    """

    def create_initializers(bias: str) -> dict[str, Any]:
        kernel = keras.initializers.TruncatedNormal(stddev=0.02)
        return {"kernel_initializer": kernel, "bias_initializer": bias}

    fused: dict[str, Any] = {"pre_activation": "relu"} if pooling == "ordinal" else {}
    x = images = keras.Input(input_shape, name="images")
    for stage, (filters, bias) in enumerate([(24, "zeros"), (48, "ones")], start=1):
        x = keras.layers.Conv2D(
            filters,
            5,
            padding="same",
            data_format="channels_last",
            activation=None if fused else "relu",
            name=f"conv{stage}",
            **create_initializers(bias),
        )(x)
        x = create_pooling_layer(pooling, 2, name=f"pool{stage}", **fused)(x)
        x = ScheduledDropout(decay_steps, name=f"dropout{stage}")(x)
    x = keras.layers.Flatten("channels_last", name="flatten")(x)
    x = keras.layers.Dense(128, activation="relu", name="dense", **create_initializers("ones"))(x)
    x = ScheduledDropout(decay_steps, name="dropout3")(x)
    logits = keras.layers.Dense(num_classes, name="logits", **create_initializers("ones"))(x)
    return keras.Model(images, logits, name="opn_cnn")


def load_reference_checkpoint(prefix: str | os.PathLike[str]) -> keras.Model:
    """Returns `opn_cnn()` with the weights and step of a checkpoint from the author's script.

    Args:
        prefix: The checkpoint's path without `.index`, such as `OrdPoolNN_model.ckpt`. Reading it
            needs TensorFlow, on any backend.
    """
    import tensorflow as tf

    prefix = os.fspath(prefix)
    if not tf.io.gfile.exists(f"{prefix}.index"):
        raise FileNotFoundError(
            f"The checkpoint file {prefix}.index does not exist. Received: {prefix=}"
        )
    reader, model = tf.train.load_checkpoint(prefix), opn_cnn()
    shapes = reader.get_variable_to_shape_map()
    variables = list(enumerate(model.trainable_weights))
    variables += [(len(variables), step) for step in model.non_trainable_weights]
    for index, variable in variables:
        name = f"Variable_{index}" if index else "Variable"
        if shapes.get(name) != list(variable.shape):
            raise ValueError(
                f"`prefix` must name a checkpoint of the original network, whose {name} has shape "
                f"{list(variable.shape)}, not {shapes.get(name)}. Received: {prefix=}"
            )
        variable.assign(ops.cast(reader.get_tensor(name), variable.dtype))
    return model
