"""JAX's interpreters and abstract values, which its compatibility policy does not cover."""

import functools
from collections.abc import Callable, Sequence
from typing import Any


def register_lowering(
    primitive: Any, select_function: Callable[[Any], Any], platform: str | None = None
) -> None:
    """Lowers `primitive` by tracing the function that `select_function(context)` returns."""
    from jax.interpreters import mlir

    def lower_primitive(context: Any, *arguments: Any, **parameters: Any) -> Any:
        return mlir.lower_fun(select_function(context))(context, *arguments, **parameters)

    mlir.register_lowering(primitive, lower_primitive, platform)


def register_transformations(primitive: Any, function: Callable[..., Any]) -> None:
    """Defines `jax.jvp` and `jax.vmap` of `primitive` by those of an equivalent `function`."""
    import jax
    from jax.interpreters import ad, batching

    def compute_jvp(arguments: Sequence[Any], tangents: Sequence[Any], **parameters: Any) -> Any:
        tangents = tuple(map(ad.instantiate_zeros, tangents))
        _, tangents = jax.jvp(functools.partial(function, **parameters), tuple(arguments), tangents)
        return primitive.bind(*arguments, **parameters), tangents

    def run_batched(arguments: Sequence[Any], axes: Sequence[int | None], **parameters: Any) -> Any:
        results = jax.vmap(functools.partial(function, **parameters), tuple(axes))(*arguments)
        return results, [0] * len(results)

    ad.primitive_jvps[primitive] = compute_jvp
    batching.primitive_batchers[primitive] = run_batched


def create_array_type(prototype: Any, shape: Sequence[Any], dtype: Any, axes: Sequence[Any]) -> Any:
    """Returns an abstract value sharded by `axes`, with the varying axes of `prototype`."""
    import jax

    sharding = prototype.sharding.update(spec=jax.P(*axes))
    return prototype.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)
