"""Built-in ops with markers, which the shim replaces with the kernel's ops when the graph runs.

Saved graphs therefore contain no custom op. custom_ops/bindings/tensorflow/marker.h has the format.
"""

from collections.abc import Sequence

import tensorflow as tf

from ordpool_keras import portable
from ordpool_keras.geometry import Windows
from ordpool_keras.operands import Gradients, Operands
from ordpool_keras.private_api.lowering import set_integers_attribute
from ordpool_keras.tensors import Tensor

MARKER_ATTRIBUTE = "_ordpool_v2"
_PAIRED_ATTRIBUTE = "_ordpool_paired"
_FORWARD, _BACKWARD = 1, 2


# AutoGraph would spend seconds on converting the portable path, which does not need it.
@tf.autograph.experimental.do_not_convert
def pool(windows: Windows, operands: Operands) -> Tensor:
    if tf.executing_eagerly():
        return portable.pool(windows, operands)
    marked: list[Tensor] = []

    def trace_forward(windows: Windows, operands: Operands) -> Tensor:
        outputs = portable.forward(windows, operands)
        tensors = [outputs, operands.inputs, operands.weights, operands.mask]
        marked.extend(_add_marker(_FORWARD, windows, tensors))
        return marked[0]

    def trace_backward(windows: Windows, operands: Operands, output_grad: Tensor) -> Gradients:
        gradients = backward(windows, operands, output_grad)
        # XLA compiles the forward marker first, and must know by then that a residual is required.
        if not tf.executing_eagerly() and gradients.inputs.graph is marked[0].graph:
            for result in (marked[0], gradients.inputs):
                set_integers_attribute(result.op, _PAIRED_ATTRIBUTE, [1])
        return gradients

    return portable.pool_with_gradient(trace_forward, trace_backward, windows, operands)


@tf.autograph.experimental.do_not_convert
def backward(windows: Windows, operands: Operands, output_grad: Tensor) -> Gradients:
    output_grad = tf.convert_to_tensor(output_grad)  # A gather's gradient is an IndexedSlices.
    gradients = portable.backward(windows, operands, output_grad)
    if tf.executing_eagerly():
        return gradients
    tensors = [*gradients, operands.inputs, operands.weights, output_grad, operands.mask]
    marked = _add_marker(_BACKWARD, windows, tensors)
    return Gradients(marked[0], None if operands.weights is None else marked[1])


def _add_marker(pass_id: int, windows: Windows, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    marked = tf.identity_n([tensor for tensor in tensors if tensor is not None], "ordinal_pool")
    set_integers_attribute(marked[0].op, MARKER_ATTRIBUTE, [pass_id, *windows.spec])
    return marked
