"""Private calls into Keras' masks."""

from typing import Any

import keras
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.losses.loss import reduce_weighted_values


def get_mask(tensor: Any) -> Any:
    """Returns the mask that a layer has attached to `tensor`, or None."""
    return get_keras_mask(tensor)


def set_mask(tensor: Any, mask: Any) -> None:
    set_keras_mask(tensor, mask)


def attach_mask_to_primal(tensor: Any) -> None:
    """Keeps the mask of a JAX tracer that leaves `jax.grad` as an auxiliary output.

    What leaves is the tracer's primal value, and Keras hands that to the metrics.
    """
    mask = get_keras_mask(tensor)
    while mask is not None and hasattr(tensor, "primal"):
        tensor, mask = tensor.primal, getattr(mask, "primal", mask)
        set_keras_mask(tensor, mask)


def forward_masks_to_metrics(model: keras.Model) -> None:
    """Hands the masks that the loss saw to the metrics, for which MLX copies the predictions."""
    compute_loss, compute_metrics = model.compute_loss, model.compute_metrics
    masks: list[Any] = []

    def record_masks(
        x: Any = None, y: Any = None, y_pred: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        masks[:] = map(get_keras_mask, keras.tree.flatten(y_pred))
        return compute_loss(x, y, y_pred, *args, **kwargs)

    def restore_masks(x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        for tensor, mask in zip(keras.tree.flatten(y_pred), masks, strict=False):
            if mask is not None and mask.shape == tensor.shape[: mask.ndim]:
                set_keras_mask(tensor, mask)
        masks.clear()
        return compute_metrics(x, y, y_pred, sample_weight)

    vars(model).update(compute_loss=record_masks, compute_metrics=restore_masks)


def reduce_losses(losses: Any, weights: Any, mask: Any, reduction: str | None) -> Any:
    """Weights, masks and reduces as `keras.Loss` does, which takes no mask as an argument."""
    return reduce_weighted_values(losses, weights, mask, reduction, losses.dtype)
