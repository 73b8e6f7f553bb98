"""Pooling of PyTorch's `DTensor`s, which `keras.distribution.ModelParallel` creates.

Each process pools its own samples: the batch axis stays sharded as in the inputs, and every other
axis is gathered.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ordpool_keras.geometry import Windows
from ordpool_keras.operands import Gradients, Operands
from ordpool_keras.tensors import Tensor


def is_distributed(*tensors: Tensor | None) -> bool:
    return any(isinstance(tensor, DTensor) for tensor in tensors)


def pool_shards(pool: Callable[..., Tensor], windows: Windows, operands: Operands) -> Tensor:
    sharding = _BatchSharding(operands)
    return sharding.distribute_samples(pool(windows, sharding.get_local_operands(operands)))


def backpropagate_shards(
    backward: Callable[..., Gradients], windows: Windows, operands: Operands, output_grad: Tensor
) -> Gradients:
    sharding = _BatchSharding(operands, output_grad)
    local = backward(
        windows, sharding.get_local_operands(operands), sharding.get_local_samples(output_grad)
    )
    return Gradients(
        sharding.distribute_samples(local.inputs), sharding.distribute_partial_sums(local.weights)
    )


class _BatchSharding:
    def __init__(self, operands: Operands, output_grad: Tensor | None = None) -> None:
        inputs, tensors = operands.inputs, (*operands, output_grad)
        self._mesh = next(tensor for tensor in tensors if isinstance(tensor, DTensor)).device_mesh
        self._batch_size = inputs.shape[0]
        self._replicated = [Replicate()] * self._mesh.ndim
        placements = inputs.placements if isinstance(inputs, DTensor) else self._replicated
        self._by_sample = [Shard(0) if axis.is_shard(0) else Replicate() for axis in placements]
        # Each process computes the weight gradient of its own samples.
        self._partial = [Partial() if axis.is_shard() else axis for axis in self._by_sample]

    def get_local_operands(self, operands: Operands) -> Operands:
        return Operands(
            self.get_local_samples(operands.inputs),
            self._to_local(operands.weights, self._replicated, self._partial),
            self.get_local_samples(operands.mask),
        )

    def get_local_samples(self, tensor: Tensor | None) -> Tensor:
        return self._to_local(tensor, self._by_sample, self._by_sample)

    def distribute_samples(self, local: Tensor) -> Tensor:
        # The shards may be uneven, so the global shape is explicit.
        full = torch.empty(self._batch_size, *local.shape[1:], device="meta")
        return DTensor.from_local(
            local.contiguous(), self._mesh, self._by_sample, shape=full.shape, stride=full.stride()
        )

    def distribute_partial_sums(self, local: Tensor | None) -> Tensor | None:
        return None if local is None else DTensor.from_local(local, self._mesh, self._partial)

    def _to_local(
        self, tensor: Tensor | None, placements: Sequence[Any], grad_placements: Sequence[Any]
    ) -> Tensor:
        if tensor is None:
            return None
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, self._mesh, self._replicated, run_check=False)
        return tensor.redistribute(self._mesh, placements).to_local(grad_placements=grad_placements)
