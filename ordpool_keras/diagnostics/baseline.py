"""Identifies the implementation of Keras' max pooling, which is the benchmarks' baseline."""

from importlib import import_module

import keras


def describe_backend() -> str:
    """Returns the backend's name and version and, for TensorFlow, whether oneDNN is on."""
    backend = keras.backend.backend()
    description = f"{backend} {import_module(backend).__version__}"
    if backend == "tensorflow":
        description += f" with oneDNN {'on' if _is_onednn_enabled() else 'off'}"
    return description


def _is_onednn_enabled() -> bool:
    """Whether TensorFlow replaces `MaxPool` by oneDNN's op in a graph that it runs on the CPU."""
    import tensorflow as tf

    v1 = tf.compat.v1
    options, metadata = v1.RunOptions(output_partition_graphs=True), v1.RunMetadata()
    with (
        tf.Graph().as_default(),
        v1.Session(config=v1.ConfigProto(device_count={"GPU": 0})) as session,
    ):
        x = v1.placeholder("float32", (1, 2, 2, 1))
        session.run(tf.nn.max_pool2d(x, 2, 2, "VALID"), {x: [[[[0]] * 2] * 2]}, options, metadata)
    return any(
        node.op.startswith("_Mkl") for graph in metadata.partition_graphs for node in graph.node
    )
