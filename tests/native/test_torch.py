"""The kernel under autograd, autocast, `torch.compile`, `torch.export` and `DTensor`."""

from contextlib import ExitStack
from pathlib import Path

import keras
import numpy as np
import pytest

import ordpool_keras as opk
from ordpool_keras import oracle
from ordpool_keras.geometry import Windows
from tests.support import draw_tied_values, run_python, start_python, to_numpy, wait_for_output

pytestmark = [
    pytest.mark.skipif(keras.backend.backend() != "torch", reason="needs the PyTorch backend"),
    pytest.mark.usefixtures("native"),
]
torch = pytest.importorskip("torch")

X, W = draw_tied_values((2, 3, 6, 6)), draw_tied_values((3, 4), seed=1)
CHANNELS_FIRST = {"data_format": "channels_first"}
EXPECTED = oracle.ordinal_pool(X, W, pool_size=(2, 2), strides=(2, 2), **CHANNELS_FIRST)


def create_leaf(array):
    return torch.tensor(array, requires_grad=True)


def pool(x, w):
    return opk.ops.ordinal_pool(x, w, 2, **CHANNELS_FIRST)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = torch.nn.Conv2d(3, 3, 1)
        self.pool = opk.layers.OrdinalPooling2D(2, name="pool", **CHANNELS_FIRST)
        self.pool.build((None, 3, None, None))

    def forward(self, x):
        return self.pool(self.convolution(x))


@pytest.mark.parametrize("autocast", [False, True])
def test_layer_trains_inside_a_plain_module(kernel, autocast):
    network, pass_count = Network(), kernel.library.get_pass_count()
    before = to_numpy(network.pool.rank_weights.value)
    optimizer, losses = torch.optim.SGD(network.parameters(), 0.1), []
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            losses.append(network(torch.tensor(X)).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[2] < losses[0] and kernel.library.get_pass_count() == pass_count + 6
    assert np.all(to_numpy(network.pool.rank_weights.value) != before)
    copy = Network()
    copy.load_state_dict(network.state_dict())
    assert torch.equal(copy(torch.tensor(X)), network(torch.tensor(X)))


def test_manual_sample_reduces_the_loss():
    page = (Path(__file__).parents[2] / "docs/pytorch.md").read_text()
    namespace = {}
    exec(page.split("```py\n")[1].split("```")[0], namespace)
    assert namespace["losses"][-1] < namespace["losses"][0]


def test_autocast_keeps_the_input_dtype_and_float32_weights():
    x, w = create_leaf(X), create_leaf(W)
    with torch.autocast("cpu", torch.bfloat16):
        y = pool(x.bfloat16(), w)
    y.sum().backward()
    assert (y.dtype, w.grad.dtype) == (torch.bfloat16, torch.float32)
    np.testing.assert_array_equal(w.grad, EXPECTED.weight_grad)


@pytest.mark.parametrize(
    ("view", "memory_format"),
    [
        (lambda x: x.contiguous(memory_format=torch.channels_last), "channels_last"),
        (lambda x: x.repeat_interleave(2, -1)[..., ::2], "contiguous_format"),
    ],
)
def test_non_contiguous_inputs(view, memory_format):
    x, w = create_leaf(X), create_leaf(W.T.copy())
    y = pool(view(x), w.T)
    y.sum().backward()
    assert y.is_contiguous(memory_format=getattr(torch, memory_format))
    for actual, expected in zip((y.detach(), x.grad, w.grad.T), EXPECTED, strict=True):
        np.testing.assert_array_equal(actual, expected)
    means = opk.ops.top_k_means(view(x), **CHANNELS_FIRST).detach()
    np.testing.assert_allclose(means, oracle.top_k_means(X, **CHANNELS_FIRST)[0], atol=1e-6)


def test_derivatives_match_finite_differences(float64):
    random = np.random.default_rng(0)
    operands = create_leaf(random.random((1, 2, 4, 2))), create_leaf(random.random((2, 4)))

    def function(x, w):
        return pool(x, w).square().sum() * opk.ops.top_k_means(x, [2, -0.5]).square()

    assert torch.autograd.gradcheck(function, operands)
    assert torch.autograd.gradgradcheck(function, operands, fast_mode=True)


def test_op_passes_opcheck():
    arguments = (
        Windows.create_top_k(None, "channels_last").spec,
        create_leaf(draw_tied_values((2, 300, 20))),
        None,
        None,
        True,
    )
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    results = torch.library.opcheck(torch.ops.ordpool.pool.default, arguments, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


@pytest.fixture(scope="module")
def keras_ops_compile():
    """In Keras 3.13 under PyTorch 2.11, every function of `keras.ops` is a graph break."""
    try:
        torch.compile(keras.ops.relu, backend="eager", fullgraph=True)(torch.ones(1))
    except torch._dynamo.exc.Unsupported:
        pytest.skip("keras.ops.relu does not compile to one graph")


@pytest.mark.usefixtures("keras_ops_compile")
@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_makes_one_graph_that_runs_the_kernel(kernel, dynamic):
    def function(x, w):
        return opk.ops.top_k_means(pool(x, w), **CHANNELS_FIRST).sum()

    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for step, length in enumerate((10, 14, 900) if dynamic else (900,)):
        operands = create_leaf(draw_tied_values((2, 3, length, 6))), create_leaf(W)
        expected = torch.autograd.grad(function(*operands), operands)
        pass_count = kernel.library.get_pass_count()
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            actual = torch.autograd.grad(compiled(*operands), operands)
        assert (
            all(map(torch.equal, actual, expected))
            and kernel.library.get_pass_count() == pass_count + 4
        )


@pytest.mark.usefixtures("keras_ops_compile")
def test_compile_specializes_on_a_pool_size_argument():
    torch.compiler.reset()
    options = {"backend": "eager", "fullgraph": True, "dynamic": True}
    compiled = torch.compile(opk.ops.ordinal_pool, **options)
    for pool_size in (2, 3):
        arguments = torch.tensor(X).movedim(1, -1), torch.tensor(W), pool_size
        assert torch.equal(compiled(*arguments), opk.ops.ordinal_pool(*arguments))


def test_export_contains_only_builtin_ops():
    network, x = Network(), torch.tensor(X)
    exported = torch.export.export(network, (x,))
    assert "ordpool" not in {getattr(n.target, "namespace", "") for n in exported.graph.nodes}
    torch.testing.assert_close(exported.module()(x), network(x))


@pytest.mark.integration
@pytest.mark.usefixtures("keras_ops_compile")
def test_first_use_under_compile_and_set_num_threads():
    code = """
        import os, torch, ordpool_keras as opk
        x = torch.rand(16, 64, 64, 32, generator=torch.Generator().manual_seed(0))
        pool = lambda x: opk.ops.ordinal_pool(x, torch.ones(1, 9), 3)
        torch.set_num_threads(1)
        first = torch.compile(pool, backend="eager", fullgraph=True)(x)
        torch.set_num_threads(3)
        after_setting = len(os.listdir("/proc/self/task"))
        w = torch.ones(1, 9)
        second = opk.ops.ordinal_pool(x, w, 3)
        print(len(os.listdir("/proc/self/task")) - after_setting, torch.equal(first, second))
        print(opk.kernel_status().implementation)
    """
    # OpenMP starts two workers for a team of three threads.
    assert run_python(code)[0].split() == ["2", "True", "native"]


# FSDP and Keras' ModelParallel share one pair of processes, whose imports take most of the time.
TRAIN_DISTRIBUTED = """
    import os, sys, keras, numpy as np, torch, ordpool_keras as opk
    from keras import distribution
    from tests.native.test_nn import check_weights_train_under_fsdp

    rank, store = int(sys.argv[1]), f"file://{sys.argv[2]}"
    torch.distributed.init_process_group("gloo", store, world_size=2, rank=rank)
    check_weights_train_under_fsdp()
    random = np.random.default_rng(0)
    x, y = random.normal(size=(4, 12, 2)).astype("float32"), np.ones((4, 2), "float32")

    def train_model(samples):
        keras.utils.set_random_seed(0)
        inputs = keras.Input((12, 2))
        pooled = opk.layers.OrdinalPooling1D(3, 1, "same")(keras.layers.Dense(2)(inputs))
        top_k = opk.layers.GlobalTopKPooling1D(merge="learned")
        model = keras.Model(inputs, top_k(pooled, mask=inputs[:, :, 0] > 0))
        model.compile(keras.optimizers.SGD(0.1), "mse")
        model.fit(x[samples], y[samples], epochs=2, shuffle=False, verbose=0)
        return model.get_weights()

    expected = train_model(slice(None))
    for kernel, mesh_shape in [("native", (2, 1)), ("portable", (1, 2))]:
        os.environ["ORDPOOL_KERAS_KERNEL"] = kernel
        layouts = distribution.LayoutMap(distribution.DeviceMesh(mesh_shape, ["batch", "model"]))
        layouts["dense.*kernel"] = (None, "model")
        layouts["ordinal.*rank_weights"] = ("model", None)
        samples = slice(2 * rank, 2 * rank + 2) if mesh_shape[0] == 2 else slice(None)
        with distribution.ModelParallel(layout_map=layouts, auto_shard_dataset=False).scope():
            for actual, weights in zip(train_model(samples), expected, strict=True):
                np.testing.assert_allclose(actual, weights, atol=1e-6)
    torch.distributed.destroy_process_group()
"""


@pytest.mark.integration
@pytest.mark.skipif(keras.__version__.startswith("3.13."), reason="has no ModelParallel on PyTorch")
def test_distributed_training_matches_a_single_process(tmp_path):
    options = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        workers = []
        for rank in range(2):
            workers.append(start_python(TRAIN_DISTRIBUTED, rank, tmp_path / "store", **options))
            stack.callback(workers[-1].kill)
        list(map(wait_for_output, workers))
