"""Inserts the converted pooling calls into the converted remainder of the model."""

import copy
import dataclasses
import graphlib
import heapq
import math
from collections.abc import Iterable, Sequence

import numpy as np

from ordpool_keras.export.litert import flatbuffer
from ordpool_keras.export.litert.flatbuffer import schema
from ordpool_keras.export.partition import Partition, PoolingCall

SIGNATURE_KEY = "serving_default"

_Op = schema.BuiltinOperator
_NO_TENSOR = -1
# Both parts calibrate a shared tensor, and their scales differ by the rounding of float32 ops.
_SCALE_TOLERANCE = 1e-4

type _Operators = list[schema.OperatorT]


@dataclasses.dataclass(frozen=True)
class Region:
    """The consecutive operators of one pooling call, and the indices of its tensors."""

    call: PoolingCall
    nodes: range
    input: int
    mask: int
    output: int


@dataclasses.dataclass(eq=False)
class _Unit:
    """Operators that stay consecutive: one of the remainder, or all those of a pooling call."""

    operators: _Operators
    call: PoolingCall | None = None
    boundary: Sequence[int] = ()  # A call's input, mask and output.


def get_output_range(model: flatbuffer.Model, name: str) -> tuple[float, float] | None:
    """Returns the range of the int8 tensor behind a float32 output, if there is one."""
    graph, index = model.subgraphs[0], _get_indices(model.signatureDefs[0].outputs)[name]
    producer = _map_producers(graph.operators).get(index)
    if not producer or flatbuffer.get_builtin_code(model, producer) != _Op.DEQUANTIZE:
        return None
    scale, zero_point = _get_quantization(graph.tensors[producer.inputs[0]])
    return (-128 - zero_point) * scale, (127 - zero_point) * scale


def splice_calls(
    model: flatbuffer.Model,
    pooling: flatbuffer.Model | None,
    partition: Partition,
    has_range_rows: bool,
) -> list[Region]:
    """Makes `model`, the converted remainder, the whole model. Returns the pooling calls' nodes."""
    splicer = _Splicer(model, partition)
    if pooling:
        for call in partition.calls:
            splicer.insert_call(call, pooling, has_range_rows)
        name, entries = b"min_runtime_version", map(flatbuffer.get_metadata, (model, pooling))
        flatbuffer.set_metadata(model, name, max((x[name] for x in entries), key=_parse_version))
    splicer.merge_quantization_ops()
    return splicer.finish()


class _Splicer:
    def __init__(self, model: flatbuffer.Model, partition: Partition) -> None:
        self.model, self.graph, self.partition = model, model.subgraphs[0], partition
        (self.signature,) = model.signatureDefs
        self.inputs = _get_indices(self.signature.inputs)
        self.outputs = _get_indices(self.signature.outputs)
        self.units = [_Unit([operator]) for operator in self.graph.operators]
        self.aliases: dict[int, int] = {}  # The tensor that replaces each removed one.

    def insert_call(self, call: PoolingCall, pooling: flatbuffer.Model, is_int8: bool) -> None:
        unit, source_inputs = _Unit([], call), _get_indices(pooling.signatureDefs[0].inputs)
        copies, operands = {_NO_TENSOR: _NO_TENSOR}, [_NO_TENSOR] * 2
        producers = _map_producers(self._list_operators())
        for position, name in enumerate(call.operands):
            operands[position] = index = self._resolve(self.outputs[name])
            if (producer := producers.get(index)) and self._get_code(producer) == _Op.DEQUANTIZE:
                # The call gets its own copy of this operator, so that its input is the int8 tensor.
                operands[position], index = producer.inputs[0], self._add_tensor(index)
                unit.operators.append(_reconnect(producer, [operands[position]], [index]))
            copies[source_inputs[name]] = index
        output = self._copy_operators(pooling, call.result, copies, unit.operators)
        result = self.inputs[call.result]
        if is_int8:
            result, quantize = self._remove_range_rows(result)
            if quantize:
                unit.operators.append(_reconnect(quantize, [output], [result]))
                output = result
        if output != result:
            self.aliases[result] = output
        unit.boundary = *operands, output
        self.units.insert(0, unit)

    def merge_quantization_ops(self) -> None:
        """Turns DEQUANTIZE and QUANTIZE into one requantization, or none if the scales agree."""
        self._apply_aliases()
        producers = _map_producers(self._list_operators())
        for operator in self._list_operators():
            if self._get_code(operator) not in (_Op.QUANTIZE, _Op.SHAPE):
                continue
            producer = producers.get(operator.inputs[0])
            if not producer or self._get_code(producer) != _Op.DEQUANTIZE:
                continue
            source, target = producer.inputs[0], operator.outputs[0]
            operator.inputs = [source]
            if self._get_code(operator) == _Op.QUANTIZE and self._unify_scales(source, target):
                self.aliases[target] = source
        self._apply_aliases()

    def finish(self) -> list[Region]:
        """Writes the live operators and tensors, and the model's own signature, to the graph."""
        graph, partition = self.graph, self.partition
        inputs = [self.inputs[name] for name in partition.inputs]
        outputs = [self._resolve(self.outputs[name]) for name in partition.outputs]
        units = _sort_units(self.units)
        _remove_dead_operators(units, outputs)
        graph.operators = [operator for unit in units for operator in unit.operators]
        used = [index for operator in graph.operators for index in _list_tensors(operator)]
        kept = [index for index in dict.fromkeys(inputs + used + outputs) if index != _NO_TENSOR]
        if unconnected := [c.result for c in partition.calls if self.inputs[c.result] in kept]:
            raise RuntimeError(f"The converter changed a boundary. Received: tensors={unconnected}")
        renumbered = {_NO_TENSOR: _NO_TENSOR} | {old: new for new, old in enumerate(kept)}
        regions, start = [], 0
        for unit in units:
            nodes, start = range(start, start + len(unit.operators)), start + len(unit.operators)
            boundary = [*map(self._resolve, unit.boundary)]
            # The converter may have reduced a call to the identity or a constant.
            if unit.call and _has_boundary(unit.operators, *boundary):
                regions.append(Region(unit.call, nodes, *(renumbered[x] for x in boundary)))
        for operator in graph.operators:
            operator.inputs = [renumbered[index] for index in operator.inputs]
            operator.outputs = [renumbered[index] for index in operator.outputs]
            if operator.intermediates is not None:
                operator.intermediates = [renumbered[index] for index in operator.intermediates]
        graph.tensors = [graph.tensors[index] for index in kept]
        graph.inputs, graph.outputs = ([renumbered[x] for x in xs] for xs in (inputs, outputs))
        self.signature.inputs = self._name_tensors(partition.inputs.values(), graph.inputs)
        self.signature.outputs = self._name_tensors(partition.outputs.values(), graph.outputs)
        return regions

    def _copy_operators(
        self, source: flatbuffer.Model, name: str, copies: dict[int, int], target: _Operators
    ) -> int:
        """Appends the operators that compute the output `name` to `target`. Returns its index."""
        graph, output = source.subgraphs[0], _get_indices(source.signatureDefs[0].outputs)[name]

        def copy_tensor(index: int) -> int:
            if index not in copies:
                tensor = copy.copy(graph.tensors[index])
                tensor.name = None  # Names would be most of the file.
                tensor.buffer = flatbuffer.add_buffer(
                    self.model, flatbuffer.get_data(source, tensor)
                )
                copies[index] = len(self.graph.tensors)
                self.graph.tensors.append(tensor)
            return copies[index]

        unit = _Unit(graph.operators)
        _remove_dead_operators([unit], [output])
        for original in unit.operators:
            inputs, outputs = map(copy_tensor, original.inputs), map(copy_tensor, original.outputs)
            target.append(operator := _reconnect(original, inputs, outputs))
            code = source.operatorCodes[original.opcodeIndex]
            operator.opcodeIndex = flatbuffer.add_operator_code(self.model, code)
        return copy_tensor(output)

    def _remove_range_rows(self, index: int) -> tuple[int, schema.OperatorT | None]:
        """Removes the slice of an input. Returns its result, and the QUANTIZE that preceded it."""
        quantize = None
        for unit in self.units:
            if unit.call is None and unit.operators and unit.operators[0].inputs[:1] == [index]:
                (operator,) = unit.operators
                if self._get_code(operator) == _Op.QUANTIZE:
                    quantize, index = operator, operator.outputs[0]
                elif self._get_code(operator) in (_Op.STRIDED_SLICE, _Op.SLICE):
                    unit.operators = []
                    return operator.outputs[0], quantize
        return index, None

    def _unify_scales(self, source: int, target: int) -> bool:
        """If both are almost equal, replaces the quantization of `target` in all tensors."""
        kept, replaced = self.graph.tensors[source], self.graph.tensors[target]
        (scale, zero_point), old = _get_quantization(kept), _get_quantization(replaced)
        is_close = math.isclose(scale, old[0], rel_tol=_SCALE_TOLERANCE) and zero_point == old[1]
        if not is_close or not kept.type == replaced.type == schema.TensorType.INT8:
            return False
        # Operators such as MAXIMUM require equal scales for all their tensors.
        for tensor in self.graph.tensors:
            if tensor.type == kept.type and _get_quantization(tensor) == old:
                tensor.quantization = kept.quantization
        return True

    def _name_tensors(self, names: Iterable[str], indices: list[int]) -> list[schema.TensorMapT]:
        entries = [*map(schema.TensorMapT, (name.encode() for name in names), indices)]
        for entry in entries:
            self.graph.tensors[entry.tensorIndex].name = entry.name
        return entries

    def _add_tensor(self, template: int) -> int:
        self.graph.tensors.append(tensor := copy.copy(self.graph.tensors[template]))
        tensor.name = None
        return len(self.graph.tensors) - 1

    def _apply_aliases(self) -> None:
        for operator in self._list_operators():
            operator.inputs = [*map(self._resolve, operator.inputs)]

    def _resolve(self, index: int) -> int:
        while index in self.aliases:
            index = self.aliases[index]
        return index

    def _get_code(self, operator: schema.OperatorT) -> int:
        return flatbuffer.get_builtin_code(self.model, operator)

    def _list_operators(self) -> _Operators:
        return [operator for unit in self.units for operator in unit.operators]


def _sort_units(units: Sequence[_Unit]) -> list[_Unit]:
    """Sorts topologically. Of the units that are ready, the one with the lowest index is next."""
    producers = {x: i for i, unit in enumerate(units) for op in unit.operators for x in op.outputs}
    sorter = graphlib.TopologicalSorter(
        {
            i: {producers.get(x, i) for op in unit.operators for x in op.inputs} - {i}
            for i, unit in enumerate(units)
        }
    )
    sorter.prepare()
    ready: list[int] = []
    order = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        sorter.done(index := heapq.heappop(ready))
        order.append(units[index])
    return order


def _remove_dead_operators(units: Sequence[_Unit], outputs: Iterable[int]) -> None:
    """`units` is sorted. An operator without outputs has a side effect, and stays."""
    live = set(outputs)
    for unit in reversed(units):
        kept = []
        for operator in reversed(unit.operators):
            if not operator.outputs or live.intersection(operator.outputs):
                kept.append(operator)
                live.update(operator.inputs)
        unit.operators = kept[::-1]


def _has_boundary(operators: _Operators, x: int, mask: int, output: int) -> bool:
    inputs = {_NO_TENSOR, *(index for operator in operators for index in operator.inputs)}
    return {x, mask} <= inputs and output in _map_producers(operators)


def _reconnect(
    operator: schema.OperatorT, inputs: Iterable[int], outputs: Iterable[int]
) -> schema.OperatorT:
    result = copy.copy(operator)
    result.inputs, result.outputs = list(inputs), list(outputs)
    return result


def _list_tensors(operator: schema.OperatorT) -> list[int]:
    intermediates = [] if operator.intermediates is None else operator.intermediates
    return [*operator.inputs, *operator.outputs, *intermediates]


def _map_producers(operators: _Operators) -> dict[int, schema.OperatorT]:
    return {index: operator for operator in operators for index in operator.outputs}


def _get_indices(entries: Iterable[schema.TensorMapT]) -> dict[str, int]:
    return {entry.name.decode(): entry.tensorIndex for entry in entries}


def _get_quantization(tensor: schema.TensorT) -> tuple[float, int]:
    """Returns the scale and the zero point, or a NaN scale unless the tensor has exactly one."""
    parameters = tensor.quantization
    if not parameters or parameters.scale is None or np.size(parameters.scale) != 1:
        return math.nan, 0
    return float(parameters.scale[0]), int(parameters.zeroPoint[0])


def _parse_version(text: bytes) -> list[int]:
    return [int(part) for part in text.rstrip(b"\0").split(b".") if part]
