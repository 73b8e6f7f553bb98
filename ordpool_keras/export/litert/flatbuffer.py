"""Reads LiteRT files into the schema's objects, and writes them without duplicate data."""

import copy
import importlib
from collections.abc import Hashable
from typing import Any

import flatbuffers
import numpy as np

# Untyped, because the generated annotations make every field optional.
schema: Any = importlib.import_module("ai_edge_litert.schema_py_generated")
type Model = schema.ModelT

_BUFFER_ALIGNMENT = 16  # As the schema requires.


def parse_model(content: bytes) -> Model:
    model = schema.ModelT.InitFromPackedBuf(content)
    if any(buffer.offset > 1 for buffer in model.buffers):
        raise ValueError(f"The model must be smaller than 2 GB. Received: size={len(content):,}")
    for graph in model.subgraphs:
        graph.operators = graph.operators or []
        for owner in (graph, *graph.operators):
            owner.inputs, owner.outputs = _to_list(owner.inputs), _to_list(owner.outputs)
    return model


def get_builtin_code(model: Model, operator: schema.OperatorT) -> int:
    code = model.operatorCodes[operator.opcodeIndex]
    return max(code.builtinCode, code.deprecatedBuiltinCode)


def get_data(model: Model, owner: schema.TensorT | schema.MetadataT) -> bytes:
    data = model.buffers[owner.buffer].data
    return b"" if data is None else bytes(data)


def get_metadata(model: Model) -> dict[bytes, bytes]:
    return {entry.name: get_data(model, entry) for entry in model.metadata or []}


def set_metadata(model: Model, name: bytes, data: bytes) -> None:
    others = [entry for entry in model.metadata or [] if entry.name != name]
    model.metadata = [*others, schema.MetadataT(name, add_buffer(model, data))]


def add_buffer(model: Model, data: bytes) -> int:
    model.buffers.append(schema.BufferT(np.frombuffer(data, "uint8")))
    return len(model.buffers) - 1


def add_operator_code(model: Model, code: schema.OperatorCodeT) -> int:
    keys = [vars(existing) for existing in model.operatorCodes]
    if vars(code) in keys:
        return keys.index(vars(code))
    model.operatorCodes.append(code)
    return len(keys)


def serialize_model(model: Model) -> bytes:
    """Stores equal buffers, vectors and tables once: a sorting network repeats most of them."""
    model = copy.copy(model)
    buffer_indices = {b"": 0}

    def share_buffer(owner: Any) -> Any:
        index = buffer_indices.setdefault(get_data(model, owner), len(buffer_indices))
        return _replace(owner, buffer=index)

    def share_tensor(tensor: schema.TensorT) -> _SharedTable:
        parameters = tensor.quantization
        is_quantized = parameters and any(x is not None for x in (parameters.scale, parameters.min))
        quantization = _SharedTable(parameters) if is_quantized else None
        return _SharedTable(_replace(share_buffer(tensor), quantization=quantization))

    def share_options(operator: schema.OperatorT) -> schema.OperatorT:
        options = operator.builtinOptions
        return _replace(operator, builtinOptions=options and _SharedTable(options))

    model.subgraphs = [
        _replace(
            graph,
            tensors=[*map(share_tensor, graph.tensors)],
            operators=[*map(share_options, graph.operators)],
        )
        for graph in model.subgraphs
    ]
    model.metadata = [*map(share_buffer, model.metadata or [])]
    model.buffers = [*map(_AlignedBuffer, buffer_indices)]
    builder = _SharingBuilder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


class _SharingBuilder(flatbuffers.Builder):
    def __init__(self) -> None:
        super().__init__()
        self.offsets: dict[Hashable, int] = {}

    def CreateNumpyVector(self, x: np.ndarray) -> int:
        if (key := _create_key(x)) not in self.offsets:
            self.offsets[key] = super().CreateNumpyVector(x)
        return self.offsets[key]


class _SharedTable:
    def __init__(self, table: Any) -> None:
        self.table = table

    def Pack(self, builder: _SharingBuilder) -> int:
        if (key := _create_key(self.table)) not in builder.offsets:
            builder.offsets[key] = self.table.Pack(builder)
        return builder.offsets[key]


class _AlignedBuffer:
    """The schema's own `BufferT` ignores the alignment."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    def Pack(self, builder: _SharingBuilder) -> int:
        if self.data:
            builder.Prep(_BUFFER_ALIGNMENT, len(self.data))
            vector = builder.CreateByteVector(self.data)
        schema.BufferStart(builder)
        if self.data:
            schema.BufferAddData(builder, vector)
        return schema.BufferEnd(builder)


def _create_key(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.tobytes()
    if isinstance(value, list):
        return tuple(map(_create_key, value))
    if hasattr(value, "Pack"):
        return type(value), *map(_create_key, vars(value).values())
    return value


def _replace(table: Any, **fields: Any) -> Any:
    result = copy.copy(table)
    vars(result).update(fields)
    return result


def _to_list(indices: np.ndarray | None) -> list[int]:
    return [] if indices is None else indices.tolist()
