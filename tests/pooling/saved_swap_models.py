"""The architectures of the fixtures `saved/0.2.0-swap-*`. Their structure must not change."""

import keras
from keras import layers


class Block(layers.Layer):
    """Calls one pooling layer twice, and stores another in a list."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.pool, self.rest = layers.MaxPooling1D(name="twice"), [layers.AveragePooling1D(1)]

    def build(self, input_shape):
        self.dense = layers.Dense(5)
        self.dense.build(input_shape)

    def call(self, x):
        return self.rest[0](self.pool(self.dense(self.pool(x))))


class Classifier(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.body = keras.Sequential([Block(), layers.GlobalMaxPooling1D()])
        self.head = layers.Dense(2)

    def call(self, x):
        return self.head(self.body(x))


def build_custom_class():
    model = Classifier()
    model(keras.ops.zeros((1, 12, 3)))
    return model


def build_batch_norm_cnn():
    """Removing a ReLU node would reorder the layers of the two branches in a weights file."""

    def add_convolution(x):
        return layers.BatchNormalization()(layers.Conv1D(3, 1)(x))

    inputs = keras.Input((12, 3))
    stem = keras.Sequential(
        [layers.Conv1D(3, 1), layers.BatchNormalization(), layers.ReLU(), layers.MaxPooling1D()]
    )(inputs)
    left = layers.MaxPooling1D()(layers.Activation("relu")(add_convolution(stem)))
    right = layers.AveragePooling1D(2)(add_convolution(stem))
    pooled = layers.GlobalAveragePooling1D()(layers.Add()([right, left]))
    return keras.Model(inputs, layers.Dense(2)(pooled))


def build_masked_maximum():
    """0.2.0 did not detect this mask sentinel, and did not constrain the second layer."""
    inputs = keras.Input((12, 3))
    masked = inputs - 1e4 * keras.ops.cast(inputs < -1, "float32")
    probabilities = layers.Dense(2, "sigmoid")(layers.MaxPooling1D(name="masked")(masked))
    return keras.Model(inputs, layers.GlobalMaxPooling1D()(probabilities))
