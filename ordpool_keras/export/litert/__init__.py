"""Writes a LiteRT file whose metadata tells the delegate which built-in ops it may replace."""

import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ordpool_keras.export.litert import flatbuffer, metadata, splicing
from ordpool_keras.export.litert.calibration import CalibrationData
from ordpool_keras.export.partition import Function, Partition, Tensors

type Batches = Callable[[], Iterator[dict[str, np.ndarray]]]


def convert_model(
    partition: Partition, representative_dataset: Iterable[Any] | None = None
) -> bytes:
    batches = None
    if representative_dataset is not None:
        batches = _record_tensors(partition, CalibrationData(representative_dataset, partition))
    pooling = None
    if partition.calls:
        pooling = _convert_function(_join_calls(partition), batches, None)
    remainder = partition.remainder
    if pooling and batches:
        ranges = {c.result: splicing.get_output_range(pooling, c.result) for c in partition.calls}
        remainder, batches = _prepend_range_rows(remainder, batches, ranges)
    model = _convert_function(remainder, batches, partition.model)
    regions = splicing.splice_calls(model, pooling, partition, has_range_rows=bool(batches))
    flatbuffer.set_metadata(model, metadata.NAME, metadata.serialize_regions(model, regions))
    return flatbuffer.serialize_model(model)


def _record_tensors(partition: Partition, data: CalibrationData) -> Batches:
    """Adds the calls' operands and results to each batch."""
    probe = partition.create_probe()

    def generate_batches() -> Iterator[dict[str, np.ndarray]]:
        for inputs in data:
            tensors = probe(*map(tf.constant, inputs.values()))
            yield inputs | {name: tensor.numpy() for name, tensor in tensors.items()}

    return generate_batches


def _join_calls(partition: Partition) -> Function:
    def compute(tensors: Tensors) -> Tensors:
        return {
            call.result: call.apply_builtin_ops(
                tensors, None if call.weights is None else tf.constant(call.weights)
            )
            for call in partition.calls
        }

    names = (name for call in partition.calls for name in call.operands)
    return Function({name: partition.specs[name] for name in names}, compute)


def _prepend_range_rows(
    remainder: Function, batches: Batches, ranges: Mapping[str, tuple[float, float] | None]
) -> tuple[Function, Batches]:
    """Makes the remainder quantize each result with the range that the pooling ops gave it.

    With a mask or an unknown size, that range is wider than the calibrated values, so that other
    lengths are not clipped. Two leading rows hold its bounds. A slice removes them before they
    affect any other range, and `splicing` removes the slice.
    """
    specs = dict(remainder.specs)
    for name in ranges:
        batch_size, *sizes = specs[name].shape
        specs[name] = tf.TensorSpec((batch_size and batch_size + 2, *sizes), "float32")

    def compute(tensors: Tensors) -> Tensors:
        return remainder.compute(tensors | {name: tensors[name][2:] for name in ranges})

    def generate_batches() -> Iterator[dict[str, np.ndarray]]:
        for batch in batches():
            for name, bounds in ranges.items():
                # The zero point is rounded, so a result may exceed the range by half a step.
                result = np.clip(batch[name], *bounds) if bounds else batch[name]
                rows = [np.full_like(result[:1], bound) for bound in bounds or (0, 0)]
                batch[name] = np.concatenate([*rows, result])
            yield batch

    return Function(specs, compute), generate_batches


def _convert_function(
    function: Function, batches: Batches | None, owner: keras.Model | None
) -> flatbuffer.Model:
    """`owner` holds the function's variables and lookup tables."""
    archive = keras.export.ExportArchive()
    if owner:
        archive.track(owner)
    traced = function.to_tf_function()
    traced.get_concrete_function()
    archive.add_endpoint(splicing.SIGNATURE_KEY, traced)
    with tempfile.TemporaryDirectory() as directory:
        archive.write_out(directory, verbose=False)
        converter = tf.lite.TFLiteConverter.from_saved_model(directory, [splicing.SIGNATURE_KEY])
        if batches:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.representative_dataset = lambda: (
                {name: batch[name] for name in function.specs} for batch in batches()
            )
        with warnings.catch_warnings():
            # The calibrator warns about its own use of this class.
            warnings.filterwarnings("ignore", r"\s*Warning: tf.lite.Interpreter is deprecated")
            return flatbuffer.parse_model(converter.convert())
