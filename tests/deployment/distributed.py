"""Trains one model under a distribution strategy and saves its weights. Run as a program."""

import sys

import numpy as np
import tensorflow as tf

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
STRATEGIES = {
    "single": tf.distribute.get_strategy,
    "mirrored": lambda: tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]),
    "workers": tf.distribute.MultiWorkerMirroredStrategy,
}
BATCH = 8


def build_model():
    import keras

    import ordpool_keras as opk

    keras.utils.set_random_seed(0)
    inputs = keras.Input((6, 6, 2))
    plane = keras.layers.Conv2D(4, 1)(inputs)
    views = {
        1: keras.layers.Reshape((36, 4))(plane),
        2: plane,
        3: keras.layers.Reshape((3, 2, 6, 4))(plane),
    }
    pooled = [opk.layers.GlobalOrdinalPooling2D()(opk.layers.LocationPooling2D()(plane))]
    for rank, x in views.items():
        x = getattr(opk.layers, f"OrdinalPooling{rank}D")(2)(x)
        pooled.append(getattr(opk.layers, f"GlobalOrdinalPooling{rank}D")(4)(x))
    model = opk.models.GuideBPModel(inputs, pooled)
    model.compile(keras.optimizers.SGD(0.5))
    return model


def run_custom_loop(strategy, model, batches):
    """The loop of docs/deployment.md."""
    loss = model.default_loss()

    def run_step(x, y):
        with tf.GradientTape() as tape:
            logits = model.branch_model()(x, training=True)
            value = loss(y, logits)  # Keras divides it by the number of replicas.
        model.optimizer.apply(
            tape.gradient(value, model.trainable_weights), model.trainable_weights
        )

    train = tf.function(lambda batch: strategy.run(run_step, batch))
    for batch in strategy.experimental_distribute_dataset(batches):
        train(batch)


def main(output_prefix, *names):
    random = np.random.default_rng(0)
    data = (
        random.normal(size=(3 * BATCH, 6, 6, 2)).astype("float32"),
        random.integers(4, size=3 * BATCH),
    )
    for name in names:
        strategy = STRATEGIES[name]()
        batches = tf.data.Dataset.from_tensor_slices(data).batch(BATCH, drop_remainder=True)
        with strategy.scope():
            model = build_model()
        np.savez(f"{output_prefix}-start", *model.get_weights())
        if name == "workers":
            run_custom_loop(strategy, model, batches)
        else:
            model.fit(batches, shuffle=False, verbose=0)
        np.savez(f"{output_prefix}-{name}", *model.get_weights())


if __name__ == "__main__":
    main(*sys.argv[1:])
