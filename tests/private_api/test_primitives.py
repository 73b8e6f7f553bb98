import keras
import numpy as np
import pytest

from ordpool_keras.private_api import primitives

if keras.backend.backend() != "jax":
    pytest.skip("needs the JAX backend", allow_module_level=True)

jax, core = pytest.importorskip("jax"), pytest.importorskip("jax.extend.core")


def test_primitive_is_lowered_differentiated_and_batched():
    def scale_values(x, factor):
        return [x * factor]

    primitive = core.Primitive("scale")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda x, factor: [x])
    primitives.register_lowering(primitive, lambda context: scale_values)
    primitives.register_transformations(primitive, scale_values)
    function = jax.jit(lambda x: primitive.bind(x, factor=3.0)[0])
    assert jax.jvp(function, (2.0,), (1.0,)) == (6.0, 3.0)
    assert jax.vmap(function)(np.float32([1, 2])).tolist() == [3.0, 6.0]


def test_array_type_has_the_given_shape_and_dtype():
    created = primitives.create_array_type(jax.typeof(1.0), (4,), "uint8", [None])
    assert created == jax.typeof(np.zeros(4, "uint8"))
