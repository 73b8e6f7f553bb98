"""Wraps a network with its input scaling and masks, and compiles it."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from ordpool_keras.experiments import probing
from ordpool_keras.experiments.data import Batch, Split
from ordpool_keras.experiments.inputs import (
    convert_inputs,
    pack_inputs,
    predict_by_length,
    round_up_length,
)
from ordpool_keras.experiments.network import Network
from ordpool_keras.experiments.presets import LOSSES, Values
from ordpool_keras.experiments.scores import convert_to_logits
from ordpool_keras.models import GuideBPModel
from ordpool_keras.ops import combine_branches
from ordpool_keras.private_api.layer_graph import list_sublayers


class Classifier:
    """`model` takes raw, unpadded samples. `training_model` shares its weights, and is compiled."""

    def __init__(self, network: Network, values: Values, optimizer: keras.Optimizer) -> None:
        self.network, self.specs, given = network, network.specs, network.model
        self.branched = isinstance(given, GuideBPModel)
        self.binary = network.dataset.multi_label or network.output_width == 1
        if self.branched:
            given.inference = values.get("inference", given.inference)
        elif names := {"loss", "inference"} & values.keys():
            raise ValueError(f"`{min(names)}` requires a GuideBPModel. Received: model={given!r}")
        # Unlike Normalization, this layer keeps its statistics out of the compiled functions.
        options = {"epsilon": 1e-20, "center": False, "scale": False, "trainable": False}
        self.scaling_layers = {
            i: keras.layers.BatchNormalization(name=f"{probing.SCALING_NAME}{i or ''}", **options)
            for i, spec in enumerate(self.specs)
            if spec.scaling != "none"
        }
        wrapped = self.scaling_layers or len(self.specs) > 1
        wrapped = wrapped or (self.branched and self.binary != given.binary)
        if wrapped and _has_custom_step(given):
            raise ValueError(
                "Scaling or masking the inputs would bypass the model's own `train_step` or "
                "`compute_loss`. It requires one input, and `scaling='none'`. "
                f"Received: scaling={[spec.scaling for spec in self.specs]}"
            )
        self.model = self.training_model = self._wrap_model(False) if wrapped else given
        if network.dataset.train.lengths is not None and not _has_custom_step(given):
            with probing.ignore_mask_warnings():
                if self._is_masked(masked_model := self._wrap_model(with_masks=True)):
                    self.training_model = masked_model
        self._compile(values, optimizer)
        self.variables = [*self.model.variables, *self.training_model.optimizer.variables]
        self._initial_optimizer_state = self.get_state()[len(self.model.variables) :]
        self.pooling_layers = [x for x in list_sublayers(given) if hasattr(x, "rank_weights")]
        # XLA would compile each distinct length, so a model that applies masks gets padded samples.
        is_masked = self.training_model is not self.model
        self._pads_predictions = is_masked and self.training_model.jit_compile
        self._predictor = self.training_model if self._pads_predictions else self.model
        if self.branched:
            branch_model = self._predictor.branch_model()
            self._predictor = keras.Model(branch_model.input, _MarkAbsent()(branch_model.output))

    def summarize(self) -> str:
        parts = [f"Input shape {spec.shape}, scaling {spec.scaling}" for spec in self.specs]
        if self.network.dataset.train.lengths is not None:
            ignored = "the model ignores masks, so training batches repeat short samples"
            parts.append(ignored if self.training_model is self.model else "padding is masked")
        return "; ".join([*parts, f"outputs are {self.network.output_type}"])

    def reset(self, network: Network) -> None:
        """Takes the weights of another build of the same network, and resets the optimizer."""
        _assign(self.network.model.variables, [x.numpy() for x in network.model.variables])
        _assign(self.training_model.optimizer.variables, self._initial_optimizer_state)

    def get_state(self) -> list[np.ndarray]:
        return [variable.numpy() for variable in self.variables]

    def set_state(self, state: Sequence[np.ndarray]) -> None:
        _assign(self.variables, state)

    def get_rank_weights(self) -> dict[str, np.ndarray]:
        layers = enumerate(self.pooling_layers, start=1)
        return {f"pool{n}": probing.to_numpy(x.effective_weights).copy() for n, x in layers}

    def convert_training_inputs(self, batch: Batch) -> Any:
        """Masks the padding or, if the model ignores masks, fills it by repeating the sample."""
        arrays, masks = convert_inputs(batch, self.specs), []
        for index, mask in enumerate(batch.masks):
            if mask is not None:
                steps, lengths = np.arange(arrays[index].shape[1]), mask.sum(1, keepdims=True)
                lengths[lengths == 0] = len(steps)  # An absent input is all zeros, and unmasked.
                if self.training_model is self.model:
                    arrays[index] = arrays[index][np.arange(len(mask))[:, None], steps % lengths]
                else:
                    masks.append(steps < lengths)
        return pack_inputs([*arrays, *masks])

    def predict(
        self, split: Split, indices: np.ndarray, batch_size: int, only_input: int | None = None
    ) -> np.ndarray:
        """Returns the outputs, or the logits of each branch, which are NaN where it is absent."""

        def predict_batch(batch: Batch) -> np.ndarray:
            if not self._pads_predictions:
                return self._predictor.predict_on_batch(
                    pack_inputs(convert_inputs(batch, self.specs))
                )
            with probing.ignore_mask_warnings():
                return self._predictor.predict_on_batch(self.convert_training_inputs(batch))

        round_length = round_up_length if self._pads_predictions else int
        return predict_by_length(
            predict_batch, split, indices, batch_size, only_input, round_length
        )

    def compute_logits(self, outputs: np.ndarray, mode: str | None = None) -> np.ndarray:
        """Converts the result of `predict` to logits, `(samples, classes)`."""
        if self.branched:
            present, mode = ~np.isnan(outputs).all(-1), mode or self.model.inference
            outputs = np.where(present[..., None], outputs, 0)
            outputs = probing.to_numpy(combine_branches(outputs, mode, present, self.binary))
        multi_label = self.network.dataset.multi_label
        return convert_to_logits(outputs, self.network.output_type, multi_label)

    def _wrap_model(self, with_masks: bool) -> keras.Model:
        given, count = self.network.model, len(self.specs)
        names = ["pixels"] if count == 1 else [f"input_{index}" for index in range(count)]
        inputs = [
            keras.Input(spec.shape, dtype=spec.dtype, name=name)
            for spec, name in zip(self.specs, names, strict=True)
        ]
        present = keras.Input((count,), dtype="bool", name="present")
        tensors, masks = [], []
        for index, x in enumerate(inputs):
            x = self.scaling_layers[index](x) if index in self.scaling_layers else x
            if count > 1:
                flags = ops.reshape(present[:, index], (-1, *[1] * (len(x.shape) - 1)))
                x = ops.where(flags, x, ops.zeros_like(x))
            if with_masks and x.shape[1] is None:
                masks.append(keras.Input((None,), dtype="bool"))
                x = _AttachMask(autocast=False)([x, masks[-1]])
            tensors.append(x)
        inputs = pack_inputs([*inputs, *[present] * (count > 1), *masks])
        tensors = self.network.pack_inputs([*tensors, present])
        if not self.branched:
            return keras.Model(inputs, given(tensors), name=given.name)
        branch_present = None
        if count > 1 and not self.network.takes_present:
            branch_present = ops.matmul(ops.cast(present, "float32"), self._find_dependencies()) > 0
        branches = given.branch_model()(tensors)
        options = {"present": branch_present, "binary": self.binary, "name": given.name}
        return GuideBPModel(inputs, branches, given.inference, **options)

    def _find_dependencies(self) -> np.ndarray:
        """Returns `(inputs, branches)`: 1 where changing the input changes the branch."""
        network, model, outputs = self.network, self.network.model.branch_model(), []
        for index in range(len(self.specs) + 1):  # The last index changes only unused flags.
            arrays = network.get_samples()
            arrays[index] = arrays[index] * (np.nan if arrays[index].dtype == "float32" else 0)
            outputs.append(probing.to_numpy(model(network.pack_inputs(arrays))))
        depends = (np.array(outputs[:-1]) != outputs[-1]).any(axis=(1, 3))
        return (depends | ~depends.any(axis=0)).astype("float32")

    def _is_masked(self, masked_model: keras.Model) -> bool:
        """Whether masked padding leaves the outputs unchanged."""
        arrays, masks = self.network.get_samples(), []
        padded, layers = list(arrays), list_sublayers(masked_model)
        # A Masking layer and an Embedding recognize padding by its value, 0.
        masks_zeros = any(isinstance(layer, keras.layers.Masking) for layer in layers)
        for index in (i for i, spec in enumerate(self.specs) if spec.shape[0] is None):
            x = arrays[index]
            noise = np.random.default_rng(0).normal(0, 10 * np.abs(x).max() + 1, x.shape)
            padding = noise * (x.dtype == "float32" and not masks_zeros)
            padded[index] = np.concatenate([x, padding.astype(x.dtype)], axis=1)
            masks.append(np.arange(2 * x.shape[1])[None] < x.shape[1])
        with probing.perturb_weights(self.model):
            expected = probing.to_numpy(self.model(pack_inputs(arrays)))
            actual = probing.to_numpy(masked_model(pack_inputs([*padded, *masks])))
        return np.allclose(actual, expected, rtol=1e-3, atol=1e-5)

    def _compile(self, values: Values, optimizer: keras.Optimizer) -> None:
        given, from_logits = self.network.model, self.network.output_type == "logits"
        loss, accuracy = keras.losses.SparseCategoricalCrossentropy(from_logits), "accuracy"
        options = {}
        if self.binary and not self.branched:
            loss = keras.losses.BinaryCrossentropy(from_logits)
            accuracy = keras.metrics.BinaryAccuracy("accuracy", threshold=0 if from_logits else 0.5)
        if given.compiled:
            optimizer, loss = _reset_optimizer(given.optimizer, values["learning_rate"]), given.loss
            options = {"jit_compile": given.jit_compile, "run_eagerly": given.run_eagerly}
        if self.branched and ("loss" in values or not given.compiled):
            loss = LOSSES[values.get("loss", "default")][self.binary]()
        self.training_model.compile(optimizer, loss, metrics=[accuracy], **options)
        self.training_model.optimizer.build(self.training_model.trainable_weights)


class _AttachMask(keras.layers.Layer):
    def call(self, inputs: Sequence[Any]) -> Any:
        return inputs[0]

    def compute_mask(self, inputs: Sequence[Any], mask: Any = None) -> Any:
        return inputs[1]


class _MarkAbsent(keras.layers.Layer):
    def call(self, inputs: Any, mask: Any = None) -> Any:
        return inputs if mask is None else ops.where(mask[..., None], inputs, np.nan)

    def compute_mask(self, inputs: Any, mask: Any = None) -> None:
        return None


def _has_custom_step(model: keras.Model) -> bool:
    base = GuideBPModel if isinstance(model, GuideBPModel) else keras.Model
    methods = ("train_step", "compute_loss")
    return any(getattr(type(model), name) is not getattr(base, name) for name in methods)


def _reset_optimizer(optimizer: keras.Optimizer, learning_rate: float | None) -> keras.Optimizer:
    """Returns the optimizer at step 0. One that was loaded from a file has taken steps."""
    if optimizer.built:
        optimizer = type(optimizer).from_config(optimizer.get_config())
    if learning_rate:
        try:
            optimizer.learning_rate = learning_rate
        except TypeError:
            message = "The model is compiled with a schedule, so `learning_rate` must be omitted."
            raise ValueError(f"{message} Received: learning_rate={learning_rate}") from None
    return optimizer


def _assign(variables: Sequence[keras.Variable], values: Sequence[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
