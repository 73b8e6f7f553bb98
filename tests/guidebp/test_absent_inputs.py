"""An input that feeds only absent branches has no effect on training, whatever it holds."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from numpy.testing import assert_allclose, assert_array_equal

import ordpool_keras as opk
from ordpool_keras.private_api.layer_graph import list_sublayers
from ordpool_keras.private_api.masks import get_mask
from tests.support import to_numpy

# Both modalities, the first, the second and neither.
PRESENT = np.array([[1, 1], [1, 0], [0, 1], [0, 0]] * 2, bool)
LABELS = np.arange(8) % 3
FEATURES = np.random.default_rng(0).uniform(1, 2, (2, 8, 4)).astype("float32")
INVALID = np.float32([np.nan, np.inf, -np.inf, 1e30])


def fill_absent(value, present=PRESENT, features=FEATURES):
    return [np.where(present[..., [j]], features[j], value).astype("float32") for j in range(2)]


def create_encoder():
    hidden = [layers.Dense(5), layers.BatchNormalization(momentum=0.5), layers.Activation("tanh")]
    return keras.Sequential([*hidden, layers.Dense(3, activity_regularizer="l2")])


def create_inputs(shape=(4,), present_shape=(2,)):
    first, second = keras.Input(shape, name="first"), keras.Input(shape, name="second")
    return first, second, keras.Input(present_shape, dtype="bool", name="present")


def build_from_branches(create_branches):
    def build_model():
        first, second, present = inputs = create_inputs()
        return opk.models.GuideBPModel([*inputs], create_branches(first, second), present=present)

    return build_model


def create_separate_branches(*inputs):
    return [create_encoder()(x) for x in inputs]


def create_shared_branches(*inputs):
    return list(map(create_encoder(), inputs))


def create_reshaped_branches(*inputs):
    return layers.Reshape((2, 3))(layers.Concatenate()(create_separate_branches(*inputs)))


def create_branches_from_stacked_features(*inputs):
    return layers.Dense(3)(ops.stack([layers.Dense(5)(x) for x in inputs], axis=1))


def create_nested_branches(first, second):
    inputs = [keras.Input((4,), name=name) for name in "ba"]
    network = keras.Model(inputs, opk.layers.StackBranches()(create_separate_branches(*inputs)))
    return network({"a": second, "b": first})


def build_plain_model():
    first, second, present = inputs = create_inputs()
    stacked = opk.layers.StackBranches()(create_separate_branches(first, second))
    return keras.Model([*inputs], opk.layers.MaskBranches()([stacked, present]))


def build_encoders_around_a_masked_model():
    first, second, present = inputs = create_inputs()
    features = [layers.Dense(4)(first), layers.Dense(4)(second), present]
    return keras.Model([*inputs], build_plain_model()(features))


def train_model(build_model, x, y=LABELS, **options):
    keras.utils.set_random_seed(0)
    model = build_model()
    # Tracing takes longer than these few steps, except on JAX.
    options = options or {"run_eagerly": keras.backend.backend() != "jax"}
    model.compile(keras.optimizers.SGD(0.1), opk.losses.GuideBP(1.0), **options)
    return model, model.train_on_batch(x, y)


def assert_same_training(build_model, x, other_x, y=LABELS, **options):
    model, _ = train_model(build_model, x, y, **options)
    initial, results = model.get_weights(), []
    for inputs in (x, other_x):
        model.set_weights(initial)
        model.reset_metrics()
        results.append([model.train_on_batch(inputs, y), *model.get_weights()])
    for actual, expected in zip(*results, strict=True):
        assert np.isfinite(actual).all()
        assert_array_equal(actual, expected)
    assert (results[0][1] != initial[0]).any()


@pytest.mark.parametrize(
    "build_model",
    [
        build_from_branches(create_separate_branches),
        build_from_branches(create_shared_branches),
        build_from_branches(create_reshaped_branches),
        build_from_branches(create_branches_from_stacked_features),
        build_from_branches(create_nested_branches),
        build_plain_model,
        build_encoders_around_a_masked_model,
    ],
    ids=["separate", "shared", "reshaped", "stacked_features", "nested", "plain", "outer"],
)
def test_absent_values_do_not_change_training(build_model):
    x, other_x = ([*fill_absent(value), PRESENT] for value in (INVALID, 0))
    assert_same_training(build_model, x, other_x)


@pytest.mark.parametrize(
    "jit_compile",
    ["auto", pytest.param(True, marks=[pytest.mark.tensorflow, pytest.mark.integration])],
)
def test_dict_inputs_with_present_computed_from_nan(jit_compile):
    def build_model():
        first, second, _ = create_inputs()
        present = ops.stack([ops.isfinite(x[:, 0]) for x in (first, second)], axis=1)
        branches = create_separate_branches(first, second)
        return opk.models.GuideBPModel(
            {"first": first, "second": second}, branches, present=present
        )

    x, other_x = (
        dict(zip(("first", "second"), fill_absent(value), strict=True))
        for value in (np.nan, INVALID[::-1] * np.inf)
    )
    assert_same_training(build_model, x, other_x, jit_compile=jit_compile)


@pytest.mark.parametrize("layout", ["sliced", "branch_axis"])
def test_one_input_holds_both_modalities(layout):
    def build_model():
        inputs, present = keras.Input((2, 4)), keras.Input((2,), dtype="bool")
        scaled = layers.Rescaling(0.5)(inputs)
        if layout == "sliced":
            branches = create_separate_branches(scaled[:, 0], scaled[:, 1])
        else:
            branches = create_encoder()(scaled)
        return opk.models.GuideBPModel([inputs, present], branches, present=present)

    x, other_x = ([np.stack(fill_absent(value), axis=1), PRESENT] for value in (INVALID, 0))
    assert_same_training(build_model, x, other_x)


def test_present_per_position():
    def build_model():
        first, second, present = inputs = create_inputs((None, 4), (None, 2))
        branches = create_separate_branches(first, second)
        return opk.models.GuideBPModel([*inputs], branches, present=present)

    x, other_x = (
        [array.reshape(2, 4, -1) for array in (*fill_absent(value), PRESENT)]
        for value in (INVALID, 0)
    )
    assert_same_training(build_model, x, other_x, LABELS.reshape(2, 4))


def test_inputs_that_feed_a_present_branch_are_unchanged():
    first, second, present = inputs = create_inputs((None, 4), (None, 2))
    convolved = layers.Conv1D(3, 3, padding="same")(first)  # Reads absent positions too.
    fused = layers.Dense(3)(layers.Concatenate()([first, second]))
    stacked = opk.layers.StackBranches()([convolved, fused])
    masked = keras.Model([*inputs], opk.layers.MaskBranches()([stacked, present]))
    x = [array.reshape(2, 4, -1) for array in (*FEATURES, PRESENT)]
    expected = to_numpy(keras.Model([first, second], stacked)(x[:2])) * x[2][..., None]
    assert_allclose(to_numpy(masked(x, training=True)), expected, atol=1e-6)


def test_another_output_keeps_its_input():
    first, second, present = inputs = create_inputs()
    branches = [layers.Dense(3)(first), layers.Dense(3)(second)]
    masked = opk.layers.MaskBranches()([opk.layers.StackBranches()(branches), present])
    _, actual = keras.Model([*inputs], [masked, branches[0]])([*FEATURES, PRESENT], training=True)
    assert_array_equal(to_numpy(actual), to_numpy(keras.Model(first, branches[0])(FEATURES[0])))


def test_nan_in_a_present_input_is_not_hidden():
    _, loss = train_model(build_plain_model, [*fill_absent(np.nan), np.ones_like(PRESENT)])
    assert np.isnan(loss)


@pytest.mark.parametrize("is_nested", [False, True])
def test_batch_normalization_matches_training_on_the_present_rows(is_nested):
    def build_model():
        first, second, present = inputs = create_inputs()
        branches = create_nested_branches if is_nested else create_separate_branches
        model = opk.models.GuideBPModel([*inputs], branches(first, second), present=present)
        for layer in list_sublayers(model):  # Keras 3.13 sums this penalty over the batch.
            layer.activity_regularizer = None
        return model

    present = np.array([[True, False], [False, False]] * 4)
    x = [*fill_absent(np.nan, present), present]
    model, _ = train_model(build_model, x)
    reference, _ = train_model(build_model, [array[::2] for array in x], LABELS[::2])
    for actual, expected in zip(model.get_weights(), reference.get_weights(), strict=True):
        assert_allclose(actual, expected, atol=1e-5)
    statistics = [variable.numpy() for variable in model.non_trainable_weights]
    is_initial = [np.isin(values, (0, 1)).all() for values in statistics]
    assert is_initial == [False, False, True, True]


def test_modality_that_is_absent_from_the_whole_batch_gives_finite_gradients():
    def create_branches(first, second):
        logs = ops.log(second)
        standardized = logs / ops.std(logs, axis=-1, keepdims=True)
        frozen = create_encoder()(standardized, training=False)
        return [layers.Dense(3)(first), frozen]

    present = np.tile([True, False], (8, 1))
    x, other_x = ([*fill_absent(value, present), present] for value in (INVALID, 0))
    assert_same_training(build_from_branches(create_branches), x, other_x)


def test_tokens_and_padding_of_an_absent_sequence_have_no_effect():
    def build_model():
        inputs = [keras.Input((4,), dtype="int32") for _ in range(2)]
        present = keras.Input((2,), dtype="bool")
        branches = [layers.Dense(3)(layers.Embedding(9, 2, mask_zero=True)(x)) for x in inputs]
        return opk.models.GuideBPModel([*inputs, present], branches, present=present)

    tokens = np.random.default_rng(0).integers(1, 9, (2, 8, 4))
    tokens[:, 0, 2:] = 0
    x, other_x = (
        [*(array.astype("int32") for array in fill_absent(value, features=tokens)), PRESENT]
        for value in (0, 1000)
    )
    y = np.tile(LABELS[:, None], 4)
    assert_same_training(build_model, x, other_x, y)
    mask = get_mask(build_model().branch_model()(x, training=True))
    expected = np.repeat(PRESENT[:, None], 4, axis=1)
    expected[0, 2:] = False
    assert_array_equal(to_numpy(mask), expected)


def test_input_without_a_row_for_each_sample_is_unchanged():
    def build_model():
        first, table, present = inputs = create_inputs()
        branches = [layers.Dense(3)(first), layers.Dense(3)(first + ops.mean(table, axis=0))]
        return opk.models.GuideBPModel([*inputs], branches, present=present)

    model, x = build_model(), [FEATURES[0], FEATURES[1, :5], PRESENT]
    expected = model([FEATURES[0], np.tile(x[1].mean(axis=0), (8, 1)), np.ones_like(PRESENT)])
    assert_allclose(to_numpy(model(x))[0], to_numpy(expected)[0], atol=1e-6)


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_loaded_model_ignores_absent_values(name, tmp_path):
    build_from_branches(create_separate_branches)().save(tmp_path / name)
    x, other_x = ([*fill_absent(value), PRESENT] for value in (INVALID, 0))
    assert_same_training(lambda: keras.saving.load_model(tmp_path / name), x, other_x)


@pytest.mark.integration
@pytest.mark.skipif(keras.backend.backend() != "torch", reason="needs the PyTorch backend")
def test_torch_compile_matches_eager_execution():
    import torch

    model = build_from_branches(lambda *inputs: [layers.Dense(3)(x) for x in inputs])()
    x = [torch.tensor(array) for array in (*fill_absent(INVALID), PRESENT)]
    actual = torch.compile(lambda x: model(x, training=True), backend="eager")(x)
    assert_allclose(to_numpy(actual), to_numpy(model(x)), atol=1e-6)
