"""Serializes the metadata that the delegate reads. docs/serving.md defines the format."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from ordpool_keras.export.fingerprint import compute_fingerprint
from ordpool_keras.export.litert import flatbuffer
from ordpool_keras.export.litert.flatbuffer import schema
from ordpool_keras.export.litert.splicing import Region

NAME = b"ordpool"
VERSION = 1

_Op, _Type = schema.BuiltinOperator, schema.TensorType
# The runtime's `TfLiteType` of each of the file's types.
_RUNTIME_TYPES = {
    _Type.FLOAT32: 1,
    _Type.INT32: 2,
    _Type.UINT8: 3,
    _Type.INT64: 4,
    _Type.BOOL: 6,
    _Type.INT16: 7,
    _Type.INT8: 9,
    _Type.FLOAT16: 10,
    _Type.FLOAT64: 11,
}
_REDUCTIONS = (
    *(_Op.MEAN, _Op.SUM, _Op.REDUCE_PROD, _Op.REDUCE_MAX, _Op.REDUCE_MIN),
    *(_Op.REDUCE_ANY, _Op.REDUCE_ALL),
)
_SLICE_MASKS = ("beginMask", "endMask", "ellipsisMask", "newAxisMask", "shrinkAxisMask")
# The layout and fields of the runtime's struct of options, as in `GetOptionBytes` of the delegate.
# The options of the other operators that pooling uses repeat what their tensors specify.
OPTION_LAYOUTS: dict[int, tuple[str, ...]] = {
    **dict.fromkeys(_REDUCTIONS, ("?", "keepDims")),
    **dict.fromkeys((_Op.ADD, _Op.MUL, _Op.SUB, _Op.DIV), ("i", "fusedActivationFunction")),
    _Op.CUMSUM: ("??", "exclusive", "reverse"),
    _Op.CONCATENATION: ("ii", "axis", "fusedActivationFunction"),
    _Op.GATHER: ("ii", "axis", "batchDims"),
    _Op.PACK: ("ii", "valuesCount", "axis"),
    _Op.UNPACK: ("ii", "num", "axis"),
    _Op.STRIDED_SLICE: ("iiiii?", *_SLICE_MASKS, "offset"),
}


def serialize_regions(model: flatbuffer.Model, regions: Sequence[Region]) -> bytes:
    parts = [struct.pack("<2i", VERSION, len(regions))]
    for region in regions:
        record = _serialize_record(model, region)
        parts += [record, compute_fingerprint(record + _serialize_nodes(model, region.nodes))]
    return b"".join(parts)


def _serialize_record(model: flatbuffer.Model, region: Region) -> bytes:
    spec, weights = region.call.windows.spec, region.call.weights
    weights = np.zeros((0, 0), "<f4") if weights is None else weights.astype("<f4")
    if model.subgraphs[0].tensors[region.output].type == _Type.INT8 and _fits_float16(weights):
        weights = weights.astype("<f2")
    indices = region.nodes.start, len(region.nodes), region.input, region.mask, region.output
    sizes = len(spec), *weights.shape, weights.itemsize
    return struct.pack(f"<9i{len(spec)}q", *indices, *sizes, *spec) + weights.tobytes()


def _fits_float16(weights: np.ndarray) -> bool:
    """Whether each row's total rounding error is at most 2**-11 of its sum."""
    with np.errstate(over="ignore", invalid="ignore"):
        errors = np.abs(weights.astype("float16") - weights).sum(axis=1)
    return bool(np.all(errors <= np.abs(weights.sum(axis=1)) * 2**-11))


def _serialize_nodes(model: flatbuffer.Model, nodes: range) -> bytes:
    """Mirrors `ComputeFingerprint` of the delegate."""
    graph, parts, added = model.subgraphs[0], [], {-1}
    for operator in graph.operators[nodes.start : nodes.stop]:
        code = flatbuffer.get_builtin_code(model, operator)
        layout, *fields = OPTION_LAYOUTS.get(code, ("",))
        options = (getattr(operator.builtinOptions, field, 0) for field in fields)
        parts.append(struct.pack(f"<i{layout}", code, *options))
        for indices in (operator.inputs, operator.outputs):
            parts.append(_serialize_array(indices, "<i4"))
            for index in indices:
                if index not in added:
                    parts.append(_serialize_tensor(model, graph.tensors[index]))
                added.add(index)
    return b"".join(parts)


def _serialize_tensor(model: flatbuffer.Model, tensor: schema.TensorT) -> bytes:
    quantization = tensor.quantization or schema.QuantizationParametersT()
    parts = [
        struct.pack("<i", _RUNTIME_TYPES[tensor.type]),
        _serialize_array(quantization.scale, "<f4"),
        _serialize_array(quantization.zeroPoint, "<i4"),
    ]
    if data := flatbuffer.get_data(model, tensor):
        parts += [_serialize_array(tensor.shape, "<i4"), data]
    return b"".join(parts)


def _serialize_array(values: Any, dtype: str) -> bytes:
    array = np.array([] if values is None else values, dtype)
    return struct.pack("<i", len(array)) + array.tobytes()
