"""The TensorFlow ops validate their operands."""

import contextlib
import math
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ordpool_keras.geometry import MAX_WINDOW_SIZE, Windows

pytestmark = pytest.mark.tensorflow
tf = pytest.importorskip("tensorflow")


VALID_ARGUMENTS = {
    "input": np.ones((1, 4, 4, 3), "float32"),
    "weights": [np.ones((3, 4), "float32")],
    "output_grad": np.ones((1, 2, 2, 3), "float32"),
    "mask": [],
    "residual": [],
    "spec": [0, 0, 0, 2, 2, 2, 2],
}
MASK = np.ones((1, 4, 4), bool)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": np.ones((4, 3), "float32")}, r"3, 4 or 5 dimensions.*\(4, 3\)"),
        ({"spec": [0]}, r"spec=\(0\)"),
        ({"spec": [0, 0, 0, 2, 2, 0, 2]}, "must be positive"),
        ({"spec": [0, 0, 0, 5, 2, 2, 2]}, r"exceeds.*pool_size=\(5, 2\)"),
        ({"spec": [0, 1, 0, 2**62, 2**62, 1, 1]}, f"at most {MAX_WINDOW_SIZE} values"),
        ({"weights": [np.ones((2, 4), "float32")]}, r"weights.shape=\(2, 4\)"),
        ({"weights": [np.ones((3, 0), "float32")]}, r"weights.shape=\(3, 0\)"),
        ({"weights": [tf.ones((3, 4), "float64")]}, "otherwise float32"),
        ({"weights": []}, r"weights.shape=\(\)"),
        ({"input": np.ones((1,) * 6, "float32")}, "at most 5 dimensions"),
        ({"spec": [0, 0, 5]}, "Received: kind=5"),
        ({"spec": [0, 0, 2, 0, 1, 1, 0]}, "take no `weights`"),
        ({"spec": [0, 0, 2, 1, 1, 0, 0], "weights": []}, "valid counts"),
        ({"mask": [np.array(True)], "spec": [0, 0, 0]}, r"mask.shape=\(\)"),
        ({"output_grad": np.ones((1, 2, 1, 3), "float32")}, r"Received: shape=\(1, 2, 1, 3\)"),
        ({"spec": [0, 0, 1, 3, 3, 1, 1]}, "a weight for each of"),
        ({"mask": [MASK]}, "requires global pooling"),
        ({"mask": [MASK[:, :3]], "spec": [0, 0, 0]}, r"mask.shape=\(1, 3, 4\)"),
        ({"mask": [MASK, MASK], "spec": [0, 0, 0]}, "at most one tensor"),
    ],
)
def test_invalid_operand_raises_invalid_argument_error(kernel, change, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        kernel.ops.ordinal_pool_grad(**VALID_ARGUMENTS | change)


SIZES = st.integers(1, 6) | st.sampled_from([0, -1, 2000, MAX_WINDOW_SIZE, 2**31, 2**63 - 1])


@settings(max_examples=400)
@given(data=st.data())
def test_random_call_is_correct_if_valid_and_raises_otherwise(kernel, data):
    rank = data.draw(st.integers(0, 4))
    shape = data.draw(st.lists(st.integers(0, 5), min_size=rank + 2, max_size=rank + 2))
    channels_first, same, relu, is_global = (data.draw(st.booleans()) for _ in range(4))
    window, strides = ([data.draw(SIZES) for _ in range(0 if is_global else rank)] for _ in "ws")
    spec = [int(channels_first), same + 2 * relu, 0, *window, *strides]
    spatial = shape[2:] if channels_first else shape[1:-1]
    valid = (
        1 <= rank <= 3
        and all(size > 0 for size in window + strides)
        and math.prod(window) <= MAX_WINDOW_SIZE
        and (not relu if is_global else same or all(map(operator.le, window, spatial)))
    )
    x, w = tf.ones(shape), [tf.fill((1, 4), 0.25)]
    with contextlib.nullcontext() if valid else pytest.raises(tf.errors.InvalidArgumentError):
        y, residual = kernel.ops.ordinal_pool(x, w, [], spec, keep_residual=True)
    if valid:
        dx, (dw,) = kernel.ops.ordinal_pool_grad(x, w, [], tf.ones_like(y), [residual], spec)
        windows = y.numpy().size if x.numpy().size else 0
        np.testing.assert_allclose([np.sum(y), np.sum(dx), np.sum(dw) / 4], windows, rtol=1e-4)


@pytest.mark.parametrize(
    ("windows", "inputs", "outputs"),
    [
        (Windows((3, 3), (2, 2)), [None, 9, None, 3], [None, 4, None, 3]),
        (Windows(data_format="channels_first"), [2, None, None], [2, None]),
        (Windows.create_top_k([1, 0.5], "channels_first"), [None, 3, None], [None, 2, 3]),
    ],
)
def test_shape_inference_keeps_known_sizes(kernel, windows, inputs, outputs):
    with tf.Graph().as_default():
        x, weights = tf.compat.v1.placeholder("float32", inputs), [tf.ones((1, 1))]
        y, _ = kernel.ops.ordinal_pool(x, [] if windows.counts else weights, [], windows.spec)
    assert y.shape.as_list() == outputs
