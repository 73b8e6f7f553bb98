"""The copy that `swap_pooling` returns is complete, and independent of the original."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import ordpool_keras as opk
from ordpool_keras.private_api.layer_graph import list_sublayers
from tests.pooling.swap_support import list_pooling_classes, swap_and_compare
from tests.support import draw_tied_values, to_numpy

X = draw_tied_values((4, 12, 3), levels=50)


def build_backbone():
    return keras.Sequential([keras.Input((12, 3)), layers.Dense(4), layers.GlobalMaxPooling1D()])


def get_state(model):
    structure = [(type(x), x.name, x.trainable) for x in list_sublayers(model)]
    return structure, [weights.tolist() for weights in model.get_weights()]


def assert_independent_copy(model, **options):
    model(X)
    expected_state, expected_outputs = get_state(model), to_numpy(model(X))
    swapped = swap_and_compare(model, X, **options)
    assert not {*list_sublayers(model)} & {*list_sublayers(swapped)}
    for weight in swapped.weights:
        weight.assign(weight + 1)
    swapped.trainable = False
    assert get_state(model) == expected_state
    np.testing.assert_array_equal(to_numpy(model(X)), expected_outputs)
    return swapped


class Holder(keras.Model):
    """Returns its layers from `get_config` without serializing them."""

    def __init__(self, parts, **kwargs):
        super().__init__(**kwargs)
        self.parts = parts

    def call(self, x):
        return sum(part(x) for part in self.parts)

    def get_config(self):
        return super().get_config() | {"parts": self.parts}


@pytest.mark.parametrize("sample_inputs", [None, X], ids=["traced", "sampled"])
def test_layers_returned_by_get_config_are_copied(sample_inputs):
    model = Holder([build_backbone(), build_backbone()])
    swapped = assert_independent_copy(model, sample_inputs=sample_inputs)
    assert list_pooling_classes(swapped) == ["GlobalTopKPooling1D"] * 2


class DeserializingHolder(Holder):
    @classmethod
    def from_config(cls, config):
        return cls(**config | {"parts": keras.saving.deserialize_keras_object(config["parts"])})


def test_from_config_that_deserializes_its_layers_is_copied_and_reloaded(tmp_path):
    swapped = assert_independent_copy(DeserializingHolder([build_backbone()]))
    swapped.save(tmp_path / "model.keras")
    custom_objects = {"DeserializingHolder": DeserializingHolder}
    loaded = keras.saving.load_model(tmp_path / "model.keras", custom_objects)
    np.testing.assert_array_equal(to_numpy(loaded(X)), to_numpy(swapped(X)))


def test_layer_shared_within_the_model_stays_shared():
    inputs, backbone = keras.Input((12, 3)), build_backbone()
    model = keras.Model(inputs, Holder([backbone])(inputs) + backbone(inputs))
    assert len(assert_independent_copy(model).weights) == len(model.weights) + 1


def test_input_layers_keep_their_configs():
    inputs = [keras.Input((12, 3)), keras.Input((3,), optional=True)]
    model = keras.Model(inputs, [layers.MaxPooling1D()(inputs[0]), layers.Identity()(inputs[1])])
    actual, expected = (
        [layer.get_config() for layer in m.layers[:2]]
        for m in (opk.models.swap_pooling(model), model)
    )
    assert actual == expected


class AdaptedBlock(layers.Layer):
    """Stores adapted values in an attribute that its config omits."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense, self.pooling, self.mean = layers.Dense(2), layers.MaxPooling1D(), None

    def adapt(self, data):
        self.mean = data.mean((0, 1))

    def build(self, input_shape):
        self.dense.build(input_shape)

    def call(self, x):
        return self.pooling(self.dense(ops.subtract(x, self.mean)))


def test_adapted_and_lambda_layers_are_copied():
    custom, normalization = AdaptedBlock(), layers.Normalization()
    custom.adapt(X + 2)
    normalization.adapt(X + 1)
    doubling = layers.Lambda(lambda x: ops.multiply(x, 2), name="doubling")
    model = keras.Sequential([keras.Input((12, 3)), normalization, doubling, custom])
    swapped = assert_independent_copy(model)
    assert list_pooling_classes(swapped) == ["OrdinalPooling1D"]
    assert swapped.layers[-1].mean is not custom.mean
    assert keras.Model(swapped.inputs, swapped.get_layer("doubling").output).output_shape[-1] == 3


@pytest.mark.tensorflow
@pytest.mark.filterwarnings("ignore:The object being serialized includes a `lambda`")
@pytest.mark.parametrize("standardize", ["lower", lambda text: text], ids=["builtin", "lambda"])
def test_adapted_vocabulary_is_kept(standardize):
    texts = ops.convert_to_tensor(["a b c", "c c d"])
    vectorization = layers.TextVectorization(standardize=standardize, output_sequence_length=3)
    vectorization.adapt(texts)
    parts = [vectorization, layers.Embedding(6, 2), layers.GlobalMaxPooling1D()]
    swapped = swap_and_compare(keras.Sequential([keras.Input((), dtype="string"), *parts]), texts)
    assert swapped.layers[0].get_vocabulary() == vectorization.get_vocabulary()


def build_closure_model(shared, attach_in):
    class ClosureModel(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.pooling = layers.AveragePooling1D(1)
            if attach_in == "init":
                self.shared, shared.trainable = shared, False

        def build(self, input_shape):
            if attach_in == "build":
                self.shared = shared

        def call(self, x):
            x = self.pooling(x)
            return x * self.shared if isinstance(shared, keras.Variable) else self.shared(x)

    return ClosureModel()


@pytest.mark.parametrize("attach_in", ["init", "build"])
@pytest.mark.parametrize(
    "create_shared",
    [build_backbone, layers.MaxPooling1D, layers.BatchNormalization, lambda: keras.Variable(2.0)],
    ids=["backbone", "pooling", "weights", "variable"],
)
def test_state_from_an_enclosing_scope_raises_value_error(create_shared, attach_in):
    model = build_closure_model(create_shared(), attach_in)
    model(X)
    model.trainable = True
    expected_state = get_state(model)
    with pytest.raises(ValueError, match=r"would share.*enclosing scope"):
        opk.models.swap_pooling(model, sample_inputs=X)
    assert get_state(model) == expected_state


def test_lambda_that_calls_a_layer_of_the_original_raises_value_error():
    inputs, normalization = keras.Input((12, 3)), layers.BatchNormalization()
    features = layers.Lambda(lambda x: normalization(x))(normalization(inputs))
    with pytest.raises(ValueError, match="would share"):
        opk.models.swap_pooling(keras.Model(inputs, layers.MaxPooling1D()(features)))


def test_preprocessing_from_an_enclosing_scope_is_accepted():
    normalization = layers.Normalization()
    normalization.adapt(X + 1)
    model = build_closure_model(normalization, "init")
    model(X)
    assert swap_and_compare(model, X).shared is normalization


class ModelWithDefaultLoss(keras.Sequential):
    def compile(self, optimizer="rmsprop", loss="mse", **kwargs):
        super().compile(optimizer, loss, **kwargs)


@pytest.mark.parametrize("model_class", [keras.Sequential, ModelWithDefaultLoss])
@pytest.mark.parametrize(
    "wrap_optimizer", [lambda x: x, keras.optimizers.LossScaleOptimizer], ids=["plain", "scaled"]
)
def test_weight_decay_exclusions_are_copied(model_class, wrap_optimizer):
    dense_layers = [layers.Dense(3, bias_initializer="ones") for _ in range(2)]
    model = model_class([keras.Input((12, 3)), layers.MaxPooling1D(), *dense_layers])
    optimizer = keras.optimizers.SGD(1.0, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_list=[dense_layers[1].kernel], var_names=["bias"])
    model.compile(wrap_optimizer(optimizer), "mse")
    swapped = opk.models.swap_pooling(model)
    before = swapped.get_weights()
    optimizer = getattr(swapped.optimizer, "inner_optimizer", swapped.optimizer)
    optimizer.apply([ops.zeros_like(w) for w in before], swapped.trainable_weights)
    factors = [
        after.sum() / w.sum() for after, w in zip(swapped.get_weights(), before, strict=True)
    ]
    assert factors == pytest.approx([1, 0.5, 1, 1, 1])
