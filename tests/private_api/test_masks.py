import keras
import pytest

from ordpool_keras.private_api import masks
from tests.support import to_numpy


def test_a_mask_is_read_and_leaves_positions_out_of_the_mean():
    values = keras.layers.Masking()(keras.ops.convert_to_tensor([[[2.0], [0.0], [4.0]]]))
    mask = masks.get_mask(values)
    assert to_numpy(mask).tolist() == [[True, False, True]]
    assert masks.get_mask(values + 1) is None
    assert to_numpy(masks.reduce_losses(values[..., 0], None, mask, "sum_over_batch_size")) == 3


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="needs the JAX backend")
def test_mask_leaves_jax_grad_with_its_tensor():
    import jax

    def compute_loss(x):
        outputs = 2 * x
        masks.set_mask(outputs, x > 0)
        masks.attach_mask_to_primal(outputs)
        return outputs.sum(), outputs

    def get_mask(x):
        return masks.get_mask(jax.grad(compute_loss, has_aux=True)(x)[1])

    for function in (get_mask, jax.jit(get_mask)):
        assert function(jax.numpy.array([1.0, -1.0])).tolist() == [True, False]


def test_metrics_receive_the_mask_that_the_loss_saw():
    model = keras.Sequential([keras.Input((3, 1)), keras.layers.Masking()])
    model.compile(loss="mse", metrics=["mae"])
    masks.forward_masks_to_metrics(model)
    x = keras.ops.convert_to_tensor([[[2.0], [0.0], [4.0]]])
    y, y_pred = keras.ops.zeros_like(x), model(x)
    model.compute_loss(x, y, y_pred)
    assert float(model.compute_metrics(x, y, y_pred + 0)["mae"]) == 3
