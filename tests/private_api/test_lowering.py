import keras
import pytest

from ordpool_keras.private_api import lowering


@pytest.mark.tensorflow
def test_an_attribute_reaches_the_serialised_graph():
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        lowering.set_integers_attribute(tf.no_op(), "_note", [1, 2])
    assert graph.as_graph_def().node[0].attr["_note"].list.i == [1, 2]


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="needs the JAX backend")
def test_jax_tells_an_export_from_a_local_lowering():
    import jax
    from jax.extend.core import Primitive
    from jax.interpreters import mlir

    seen, probe = [], Primitive("probe")
    probe.def_abstract_eval(lambda x: x)
    mlir.register_lowering(
        probe,
        lambda context, x: seen.append(lowering.is_for_one_local_device(context)) or [x],
    )
    jax.jit(probe.bind).lower(1.0)
    jax.export.export(jax.jit(probe.bind))(1.0)
    assert seen == [True, False]


@pytest.mark.tensorflow
def test_a_tape_records_only_what_it_watches():
    import tensorflow as tf

    watched, other = tf.ones(1), tf.zeros(1)
    with tf.GradientTape() as tape:
        tape.watch(watched)
        assert lowering.is_recorded_by_tape([other, watched]) and not lowering.is_recorded_by_tape(
            [other]
        )
    assert not lowering.is_recorded_by_tape([watched])


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="needs the JAX backend")
def test_jax_names_the_axes_over_which_an_array_varies():
    import jax

    seen = []

    def look(split, whole):
        cast = lowering.cast_to_varying(frozenset({"batch"}), whole)
        seen.extend(map(lowering.get_varying_axes, (split, whole, cast)))

    jax.shard_map(
        look,
        mesh=jax.sharding.Mesh(jax.devices()[:1], "batch"),
        in_specs=(jax.P("batch"), jax.P()),
        out_specs=None,
    )(jax.numpy.ones(2), jax.numpy.ones(2))
    assert seen == [{"batch"}, set(), {"batch"}]
