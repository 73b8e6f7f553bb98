import keras
import numpy as np

from ordpool_keras.private_api import compilation


def test_get_compile_arguments_returns_the_objects():
    model, loss = keras.Sequential(), keras.losses.Huber()
    model.compile(loss=loss)
    assert compilation.get_compile_arguments(model)["loss"] is loss


def test_exclusions_are_copied_to_a_built_optimizer():
    originals, copies = ([keras.Variable(1.0, name=name) for name in "abcd"] for _ in range(2))
    source, target = (keras.optimizers.SGD(1.0, weight_decay=0.5) for _ in range(2))
    source.exclude_from_weight_decay(var_list=originals[:1], var_names=["b"])
    target.build(copies)
    pairs = zip(originals, copies, strict=True)
    compilation.copy_weight_decay_exclusions(source, target, pairs, extra_name="c")
    target.apply([keras.ops.zeros(())] * 4, copies)
    np.testing.assert_array_equal([variable.numpy() for variable in copies], [1, 1, 1, 0.5])
