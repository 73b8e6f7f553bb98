"""Private calls into the compilation state that Keras' configs omit."""

from collections.abc import Iterable
from typing import Any

import keras


def get_compile_arguments(model: keras.Model) -> dict[str, Any]:
    """Returns the objects that `compile` received. The public config has only their names."""
    return model._compile_config.config


def copy_weight_decay_exclusions(
    source: keras.Optimizer,
    target: keras.Optimizer,
    variable_pairs: Iterable[tuple[keras.Variable, keras.Variable]],
    extra_name: str,
) -> None:
    """Repeats `source.exclude_from_weight_decay` on `target`, which may already be built.

    Args:
        source: The optimizer to read.
        target: The optimizer to change. It has not taken a step.
        variable_pairs: Each variable of `source`'s model, with its counterpart in `target`'s.
        extra_name: One more entry of `var_names`.
    """
    keys = getattr(source, "_exclude_from_weight_decay", ())
    pattern = getattr(source, "_exclude_from_weight_decay_pattern", None)
    built, target.built = target.built, False
    target.exclude_from_weight_decay(
        var_list=[copy for variable, copy in variable_pairs if source._var_key(variable) in keys],
        var_names=[extra_name, pattern.pattern] if pattern else [extra_name],
    )
    target.built = built
    if hasattr(target, "_weight_decay_by_var_key"):  # Keras 3.13 decides at the first step instead.
        for variable in target._trainable_variables:
            excluded = target._is_excluded_from_weight_decay(variable)
            target._weight_decay_by_var_key[target._var_key(variable)] = not excluded
