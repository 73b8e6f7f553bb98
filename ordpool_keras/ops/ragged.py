"""Batches of sequences as `tf.RaggedTensor`, handled without importing TensorFlow."""

from keras import ops

from ordpool_keras.geometry import Windows
from ordpool_keras.tensors import Tensor


def is_ragged(tensor: Tensor) -> bool:
    return hasattr(tensor, "row_lengths")


def pad_sequences(windows: Windows, inputs: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the sequences padded to the longest, and the mask of their valid steps."""
    if not windows.is_global or windows.channels_first or len(inputs.shape) != 3:
        raise ValueError(
            "Ragged `inputs` require global pooling and the shape (batch, steps, channels). "
            f"Received: inputs.shape={tuple(inputs.shape)}, data_format={windows.data_format!r}"
        )
    dense = inputs.to_tensor()
    lengths = ops.cast(inputs.row_lengths(), "int32")
    valid = ops.arange(ops.shape(dense)[1], dtype="int32") < ops.expand_dims(lengths, 1)
    if mask is not None:
        valid = ops.logical_and(valid, mask.to_tensor() if is_ragged(mask) else mask)
    return dense, valid


def remove_padding(inputs: Tensor, dense: Tensor) -> Tensor:
    """Returns `dense` without the padding that `pad_sequences` added to `inputs`."""
    return inputs.from_tensor(dense, inputs.row_lengths())
