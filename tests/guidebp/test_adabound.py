import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ordpool_keras as opk
from tests.guidebp.examples import build_guidebp_model, create_blobs

SCHEDULE = keras.optimizers.schedules.ExponentialDecay(1e-2, 5, 0.5)
WARM_UP_AND_DECAY = keras.optimizers.schedules.PiecewiseConstantDecay([2, 6], [1e-3, 4e-3, 2e-3])
# The upper bound clips the smallest gradients' step size, and the lower bound the largest's.
SCALES = 10.0 ** np.arange(-5, 4)


def iter_published_steps(
    gradients, rates, final_lr=0.1, gamma=1e-3, beta_1=0.9, beta_2=0.999, epsilon=1e-8
):
    m = v = 0
    for t, (gradient, rate) in enumerate(zip(gradients, rates, strict=True), start=1):
        m = beta_1 * m + (1 - beta_1) * gradient
        v = beta_2 * v + (1 - beta_2) * gradient**2
        size = rate * np.sqrt(1 - beta_2**t) / (1 - beta_1**t) / (np.sqrt(v) + epsilon)
        f = final_lr * rate / max(rates[:t])
        bounded = np.clip(size, f * (1 - 1 / (gamma * t + 1)), f * (1 + 1 / (gamma * t)))
        assert bounded[0] < size[0] and bounded[-1] > size[-1] and (bounded == size).any()
        yield -bounded * m


@pytest.mark.parametrize(
    ("learning_rate", "rates", "options"),
    [
        (1e-3, [1e-3] * 12, {}),
        (SCHEDULE, 1e-2 * 0.5 ** (np.arange(12) / 5), {"gamma": 0.02, "final_lr": 0.3}),
        (WARM_UP_AND_DECAY, [1e-3] * 3 + [4e-3] * 4 + [2e-3] * 5, {}),
        (1e-3, [1e-3] * 12, {"beta_1": 0.0, "beta_2": 0.9, "epsilon": 1e-6}),
    ],
)
def test_steps_match_published_rule(learning_rate, rates, options):
    gradients = SCALES * np.random.default_rng(0).uniform(0.3, 0.6, (12, len(SCALES)))
    gradients[:, ::2] *= -1
    optimizer = opk.optimizers.AdaBound(learning_rate, **options)
    weight = keras.Variable(np.zeros(len(SCALES), "float32"))
    steps = iter_published_steps(gradients, rates, **options)
    for gradient, step in zip(gradients, steps, strict=True):
        weight.assign(np.zeros(len(SCALES), "float32"))
        optimizer.apply([keras.ops.convert_to_tensor(gradient, "float32")], [weight])
        assert_allclose(weight.numpy(), step, rtol=3e-6)


@pytest.mark.parametrize("scheduled", [False, True])
def test_reloaded_model_resumes_exactly(scheduled, tmp_path):
    x, y = create_blobs()
    model = build_guidebp_model("strong", count=2)
    model.compile(opk.optimizers.AdaBound(SCHEDULE if scheduled else 1e-2, gamma=0.5))
    model.train_on_batch(x, y)
    if not scheduled:
        model.optimizer.learning_rate = 1e-3  # as ReduceLROnPlateau does
    model.save(tmp_path / "model.keras")
    resumed = keras.saving.load_model(tmp_path / "model.keras")
    assert (type(resumed), resumed.inference) == (opk.models.GuideBPModel, "strong")
    for _ in range(3):
        model.train_on_batch(x, y)
        resumed.train_on_batch(x, y)
    for actual, expected in zip(resumed.get_weights(), model.get_weights(), strict=True):
        assert_array_equal(actual, expected)


@pytest.mark.parametrize(("start", "by_callback"), [(0.0, True), (1e-6, False)])
def test_warm_up_trains_as_well_as_with_declared_peak_rate(start, by_callback):
    x, y = create_blobs(64)
    rate = keras.optimizers.schedules.CosineDecay(start, 50, warmup_target=0.05, warmup_steps=10)
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: float(rate(4 * epoch)))
    losses = []
    for peak in (None, 0.05):
        model = build_guidebp_model(count=1)
        learning_rate = start if by_callback else rate
        model.compile(opk.optimizers.AdaBound(learning_rate, initial_learning_rate=peak))
        history = model.fit(x, y, 16, 15, 0, [scheduler] * by_callback, shuffle=False).history
        losses.append(history["loss"][-1])
    assert losses[0] == pytest.approx(losses[1], rel=0.05) and losses[0] < history["loss"][0] / 2


def test_weight_decay_is_added_to_the_gradient_unless_excluded():
    decayed, excluded, penalized = (keras.Variable(np.ones(9, "float32")) for _ in range(3))
    optimizer, reference = opk.optimizers.AdaBound(weight_decay=0.1), opk.optimizers.AdaBound()
    optimizer.exclude_from_weight_decay([excluded])
    gradient = keras.ops.convert_to_tensor(-SCALES, "float32")
    for _ in range(3):
        optimizer.apply([gradient, 0 * gradient], [decayed, excluded])
        reference.apply([gradient + 0.1 * penalized], [penalized])
    assert_allclose(decayed.numpy(), penalized.numpy(), rtol=1e-6)
    assert_array_equal(excluded.numpy(), 1)


@pytest.mark.parametrize(
    "option", [{"gamma": 0}, {"final_lr": -1}, {"beta_2": 1}, {"initial_learning_rate": 0}]
)
def test_invalid_options_raise_value_error(option):
    [(name, value)] = option.items()
    with pytest.raises(ValueError, match=f"{name}={value}"):
        opk.optimizers.AdaBound(**option)
