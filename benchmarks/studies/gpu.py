"""The benchmark of `ordpool gpu-check`, with cuDNN, PyTorch and more baselines in built-in ops.

Needs PyTorch with CUDA, beside Keras' backend.
"""

from benchmarks.baselines import create_builtin_steps
from benchmarks.runner import Study, create_grid
from ordpool_keras.diagnostics import gpu_benchmark, gpu_check

# PyTorch needs GPU memory too.
VARIABLES = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def measure_workload(context, workload):
    from benchmarks import gpu_libraries

    gpu_check.require_gpu_kernel()
    workload = gpu_benchmark.scale_batch(workload, gpu_libraries.get_memory_bytes())
    max_steps = workload.create_max_steps(gpu_benchmark.uses_xla())
    builtin_steps = create_builtin_steps(workload, max_compiled_network_size=49)
    if not workload.relu:
        max_steps |= gpu_libraries.create_max_steps(workload)
    if workload.windows.is_global:
        builtin_steps["torch.topk"] = gpu_libraries.create_top_k_step(workload)
    bandwidth = gpu_libraries.measure_copy_bandwidth(gpu_benchmark.MAX_INPUT_BYTES)
    return gpu_benchmark.measure_workload(workload, bandwidth, max_steps, builtin_steps)


def format_table(runs):
    rows = map(gpu_benchmark.format_row, runs.to_dict("records"))
    return dict(zip(gpu_benchmark.HEADINGS, zip(*rows, strict=True), strict=True))


CASES = create_grid(workload=gpu_benchmark.WORKLOADS)
STUDIES = [Study("gpu", CASES, measure_workload, format_table, variables=VARIABLES)]
