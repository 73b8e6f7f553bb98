"""The benchmarks' steps and baselines compute the pooling that they name."""

import numpy as np
import pytest
from keras import ops, tree

from benchmarks.baselines import pool_with_network, pool_with_top_k
from ordpool_keras import oracle, portable
from ordpool_keras.diagnostics.baseline import describe_backend
from ordpool_keras.diagnostics.workloads import Workload
from tests.support import list_executed_ops


def run_step(step):
    return [ops.convert_to_numpy(tensor) for tensor in tree.flatten(step())]


@pytest.mark.parametrize(
    "workload",
    [
        Workload((2, 4, 6, 3), 2, data_format="channels_first"),
        Workload((2, 10, 3), num_ranks=4, masked=0.3),
    ],
    ids=str,
)
def test_step_returns_output_and_both_gradients(workload):
    layer = workload.create_layer()
    layer.build(workload.input_shape)
    x, weights = map(ops.convert_to_numpy, (workload.create_inputs(), layer.effective_weights))
    options = workload.windows.arguments
    if workload.masked:
        options["mask"] = ops.convert_to_numpy(workload.create_mask())
        assert options["mask"].sum(axis=1).tolist() == [7, 7]
    y = oracle.ordinal_pool(x, weights, **options).outputs
    expected = oracle.ordinal_pool(x, weights, y, **options)
    for step in (workload.create_step(), workload.create_pool_step(portable.pool)):
        for actual, expected_value in zip(run_step(step), expected, strict=True):
            np.testing.assert_allclose(actual, expected_value, atol=1e-5)


@pytest.mark.parametrize("baseline", [pool_with_top_k, pool_with_network])
@pytest.mark.parametrize("workload", [Workload((2, 7, 3), 3, 2), Workload((2, 2, 2, 3))], ids=str)
def test_baseline_matches_portable_output(workload, baseline):
    expected, actual = (
        run_step(workload.create_pool_step(pool))[0] for pool in (portable.pool, baseline)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.tensorflow
def test_backend_description_matches_executed_max_pooling():
    (step,) = Workload((1, 4, 4, 2), 2).create_max_steps().values()
    uses_onednn = "_MklNativeMaxPool" in list_executed_ops(step)
    assert describe_backend().endswith("oneDNN on" if uses_onednn else "oneDNN off")
