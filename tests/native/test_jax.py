"""The kernel under JAX's transformations."""

import functools

import keras
import numpy as np
import pytest

import ordpool_keras as opk
from ordpool_keras import oracle
from tests.support import draw_tied_values, run_python

pytestmark = [
    pytest.mark.skipif(keras.backend.backend() != "jax", reason="needs the JAX backend"),
    pytest.mark.usefixtures("native"),
]
jax = pytest.importorskip("jax")

X, W = draw_tied_values((2, 6, 6, 3)), draw_tied_values((3, 4), seed=1)
EXPECTED = oracle.ordinal_pool(X, W, pool_size=(2, 2), strides=(2, 2))
pool = functools.partial(opk.ops.ordinal_pool, pool_size=2)
compute_loss_and_gradients = jax.value_and_grad(lambda x, w: pool(x, w).sum(), (0, 1))


def test_both_passes_are_custom_calls():
    assert (
        jax.jit(compute_loss_and_gradients).lower(X, W).as_text().count("custom_call @ordpool") == 2
    )


def test_export_contains_only_builtin_ops():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 6, 6, 3"), "float32")
    exported = jax.export.export(jax.jit(pool))(spec, W)
    assert "@ordpool" not in exported.mlir_module()
    np.testing.assert_allclose(exported.call(X, W), EXPECTED.outputs)


def test_per_sample_gradients():
    _, (dx, dw) = jax.vmap(compute_loss_and_gradients, (0, None))(X[:, None], W)
    np.testing.assert_allclose(dx[:, 0], EXPECTED.input_grad)
    np.testing.assert_allclose(dw.sum(0), EXPECTED.weight_grad)


def test_only_training_keeps_a_residual_and_its_condition_is_folded():
    x = draw_tied_values((2, 300, 20))
    trained = jax.jit(jax.value_and_grad(lambda x: opk.ops.top_k_means(x).sum()))
    compiled = trained.lower(x).compile().as_text()
    assert compiled.count('custom_call_target="ordpool"') == 2 and " conditional(" not in compiled
    assert '"input output residual"' in compiled and '"input residual output_grad' in compiled
    assert "residual" not in jax.jit(opk.ops.top_k_means).lower(x).as_text()


def test_unwritten_residual_is_not_read():
    x, dy = draw_tied_values((2, 300, 20)), draw_tied_values((2, 4, 20), seed=1)
    pull_back = jax.eval_shape(lambda x: jax.vjp(opk.ops.top_k_means, x)[1], x)
    saved = jax.export.export(
        jax.jit(lambda x: jax.tree.leaves(jax.vjp(opk.ops.top_k_means, x)[1]))
    )
    (dx,) = jax.tree.structure(pull_back).unflatten(saved(x).call(x))(dy)
    np.testing.assert_allclose(dx, oracle.top_k_means(x, dy)[1], atol=1e-6)


def check_grad_and_scan_inside_shard_map():
    mesh = jax.sharding.Mesh(jax.devices(), "batch")
    by_batch, replicated = jax.P("batch"), jax.P()

    def compute_local_loss(x, w):
        def run_step(total, _):
            return total + pool(x, w), opk.ops.top_k_means(x)

        total, means = jax.lax.scan(run_step, pool(x, w), length=2)
        return jax.lax.psum(total.sum() / 3 + means.sum() / 2, "batch")

    sharded_grad = jax.shard_map(
        jax.grad(compute_local_loss, (0, 1)),
        mesh=mesh,
        in_specs=(by_batch, replicated),
        out_specs=(by_batch, replicated),
    )
    dx, dw = jax.jit(sharded_grad)(X, W)
    np.testing.assert_allclose(dx, EXPECTED.input_grad + oracle.top_k_means(X)[1], atol=1e-5)
    np.testing.assert_allclose(dw, EXPECTED.weight_grad, atol=1e-5)
    return jax.jit(sharded_grad).lower(X, W).as_text()


def test_grad_and_scan_inside_shard_map(implementation):
    assert ("@ordpool" in check_grad_and_scan_inside_shard_map()) == (implementation == "native")


@pytest.mark.integration
def test_batch_is_sharded_over_two_devices_without_a_gather():
    code = """
        import jax, numpy as np, ordpool_keras as opk
        mesh = jax.sharding.Mesh(jax.devices(), "batch")
        by_batch = jax.NamedSharding(mesh, jax.P("batch"))
        x = jax.device_put(np.ones((4, 2, 2, 1), "float32"), by_batch)
        pool = jax.jit(lambda x: opk.ops.ordinal_pool(x, np.ones((1, 4), "float32"), 2))
        print(float(pool(x).sum()), "all-gather" in pool.lower(x).compile().as_text())
        from tests.native.test_jax import check_grad_and_scan_inside_shard_map
        check_grad_and_scan_inside_shard_map()
    """
    assert run_python(code, JAX_NUM_CPU_DEVICES=2)[0].split() == ["16.0", "False"]
