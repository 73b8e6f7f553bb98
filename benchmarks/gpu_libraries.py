"""GPU baselines, forward and backward: cuDNN's and PyTorch's max pooling, and `torch.topk`."""

import ctypes
import math
import timeit
from collections.abc import Callable
from typing import Any

import torch

from ordpool_keras.diagnostics.steps import Step
from ordpool_keras.diagnostics.workloads import Workload


def synchronize(result: object) -> None:
    torch.cuda.synchronize()


def get_memory_bytes() -> int:
    return torch.cuda.get_device_properties().total_memory


def measure_copy_bandwidth(byte_count: int, repeats: int = 20) -> float:
    """Returns bytes read plus bytes written, per second."""
    source, target = torch.ones(2, byte_count // 4, device="cuda")
    copy = Step(lambda: target.copy_(source), synchronize)
    return 2 * source.nbytes * repeats / min(timeit.repeat(lambda: copy(repeats), number=1))


def create_top_k_step(workload: Workload) -> Step:
    """Global pooling by one `torch.topk` of the minimum length, with automatic differentiation."""
    batch, *spatial, channels = workload.shape
    size, dtype = math.prod(spatial), getattr(torch, workload.dtype)
    ranks = workload.num_ranks or size
    x = torch.randn(batch, size, channels, dtype=dtype, device="cuda").relu().requires_grad_()
    weights = torch.rand(ranks, channels, dtype=dtype, device="cuda", requires_grad=True)
    weight_indices = torch.arange(size, device="cuda") * ranks // size
    counts = [round(size ** (thirds / 3)) for thirds in range(3)]

    def step() -> Any:
        if workload.top_k:
            largest = torch.topk(x, counts[-1], dim=1).values
            y = torch.stack([*(largest[:, :count].mean(1) for count in counts), x.mean(1)], 1)
            return torch.autograd.grad(y, x, y)
        y = (torch.topk(x, size, dim=1).values * weights.index_select(0, weight_indices)).sum(1)
        return torch.autograd.grad(y, (x, weights), y)

    return Step(step, synchronize)


def create_max_steps(workload: Workload) -> dict[str, Step]:
    """One training step for each library. A sequence is an image of one row."""
    windows, dtype, (batch, *spatial, channels) = workload.windows, workload.dtype, workload.shape
    spatial = [1, *spatial][-2:]
    layout = torch.contiguous_format if windows.channels_first else torch.channels_last
    x = torch.randn(batch, channels, *spatial, dtype=getattr(torch, dtype), device="cuda")
    x = x.relu().contiguous(memory_format=layout).requires_grad_()
    window, strides = windows.pool_size or spatial, windows.strides or spatial
    padding = [(side - 1) // 2 if windows.padding == "same" else 0 for side in window]

    def pool() -> Any:
        return torch.nn.functional.max_pool2d(x, window, strides, padding)

    y = pool().detach()
    dy = torch.randn_like(y)
    cudnn = _create_cudnn_step(x, y, dy, (*window, *padding, *strides), windows.channels_first)
    return {
        "cuDNN": Step(cudnn, synchronize),
        "PyTorch": Step(lambda: torch.autograd.grad(pool(), x, dy), synchronize),
    }


def _create_cudnn_step(
    x: Any, y: Any, dy: Any, geometry: tuple[int, ...], channels_first: bool
) -> Callable[[], None]:
    """Calls the cuDNN that PyTorch has loaded, whose pooling PyTorch itself does not use."""
    cudnn = ctypes.CDLL(f"libcudnn.so.{torch.backends.cudnn.version() // 10_000}")

    def call(name: str, *arguments: Any) -> None:
        tensors_as_pointers = [
            ctypes.c_void_p(a.data_ptr()) if torch.is_tensor(a) else a for a in arguments
        ]
        if status := getattr(cudnn, f"cudnn{name}")(*tensors_as_pointers):
            raise OSError(f"cudnn{name} failed with status {status}")

    def create(kind: str) -> ctypes.c_void_p:
        handle = ctypes.c_void_p()
        call(f"Create{kind}", ctypes.byref(handle))
        return handle

    context, pooling = create(""), create("PoolingDescriptor")
    inputs, outputs = create("TensorDescriptor"), create("TensorDescriptor")
    # The constants are those of cudnnPoolingMode_t, cudnnNanPropagation_t and so on.
    maximum, ignore_nan = 0, 0
    layout, dtype = 0 if channels_first else 1, {torch.float32: 0, torch.float16: 2}[x.dtype]
    call("SetPooling2dDescriptor", pooling, maximum, ignore_nan, *geometry)
    call("SetTensor4dDescriptor", inputs, layout, dtype, *x.shape)
    call("SetTensor4dDescriptor", outputs, layout, dtype, *y.shape)
    one, zero = ctypes.byref(ctypes.c_float(1)), ctypes.byref(ctypes.c_float(0))
    dx = torch.empty_like(x)

    def step() -> None:
        call("PoolingForward", context, pooling, one, inputs, x, zero, outputs, y)
        saved = outputs, y, outputs, dy, inputs, x
        call("PoolingBackward", context, pooling, one, *saved, zero, inputs, dx)

    return step
