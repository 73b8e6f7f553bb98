"""The cost of `swap_pooling` in Keras' applications, and the gain from fusing ReLUs."""

import timeit
from functools import partial

import keras
import numpy as np
import pandas as pd

import ordpool_keras as opk
from benchmarks.report import format_ratios, pivot_cells
from benchmarks.runner import Study, create_grid, create_timer
from ordpool_keras.diagnostics.table import format_milliseconds

IMAGE_SIZES = {"EfficientNetB0": 224, "MobileNetV3Small": 224, "ResNet50": 224, "InceptionV3": 299}
# The filter counts of convolution → batch norm → ReLU → max pooling networks, by input shape.
FILTER_COUNTS = {"32×28×28×3": (8, 16), "128×32×32×3": (32, 64, 128), "32×128×128×3": (16, 32, 64)}
CLASS_COUNT = 8
swap_pooling = partial(opk.models.swap_pooling, verbose=False)


def create_step(model, batch_size=8, step="Training"):
    shape = (batch_size, *model.input_shape[1:])
    images = np.random.default_rng(0).uniform(0, 255, shape).astype("float32")
    if step == "Inference":
        return partial(model.predict_on_batch, images)
    model.compile("sgd", "sparse_categorical_crossentropy")
    return partial(model.train_on_batch, images, np.arange(batch_size) % CLASS_COUNT)


def build_cnn(image_shape, filter_counts):
    layers = [keras.Input(image_shape)]
    for filter_count in filter_counts:
        layers.append(keras.layers.Conv2D(filter_count, 3, padding="same", use_bias=False))
        layers += [keras.layers.BatchNormalization(), keras.layers.ReLU(), keras.layers.MaxPool2D()]
    head = [keras.layers.Flatten(), keras.layers.Dense(CLASS_COUNT, "softmax")]
    return keras.Sequential([*layers, *head])


def build_application(name):
    shape = IMAGE_SIZES[name], IMAGE_SIZES[name], 3
    return getattr(keras.applications, name)(weights=None, input_shape=shape)


def measure_application(context, model):
    create_step(swap_pooling(build_cnn((4, 4, 3), [2])))()  # Excludes the process's start-up costs.
    models = {"original": build_application(model)}
    models["swapped"] = swap_pooling(models["original"])
    steps = {name: create_step(variant) for name, variant in models.items()}
    values = {f"{name}_parameters": variant.count_params() for name, variant in models.items()}
    values |= {f"{name}_first": timeit.timeit(step, number=1) for name, step in steps.items()}
    return values | context.time_calls(steps, 6)


def format_applications(runs):
    return {
        "Model": runs.model,
        "Parameters": (runs.swapped_parameters / runs.original_parameters - 1).map(
            "{:+.1%}".format
        ),
        "First step, s": runs.swapped_first.round(1),
        "First step ratio": format_ratios(runs.swapped_first, runs.original_first),
        "Step, ms": runs.swapped.map(format_milliseconds),
        "Step ratio": format_ratios(runs.swapped, runs.original),
    }


def create_copy_calls(model):
    """The baseline is Keras' own way to copy a model."""
    original = build_application(model)
    return {
        "swap": partial(swap_pooling, original),
        "clone": lambda: keras.models.clone_model(original).set_weights(original.get_weights()),
    }


def create_fusion_steps(inputs, step):
    batch_size, *image_shape = map(int, inputs.split("×"))
    models = {"original": build_cnn(image_shape, FILTER_COUNTS[inputs])}
    for name, option in (("unfused", None), ("fused", "relu")):
        models[name] = swap_pooling(models["original"], pre_activation=option)
    return {name: create_step(model, batch_size, step) for name, model in models.items()}


def format_fusion(runs):
    variants = [runs.assign(variant=x, seconds=runs[x]) for x in ("unfused", "fused")]
    runs = pd.concat(variants).sort_index(kind="stable").reset_index(drop=True)
    filters = runs.inputs.map(lambda inputs: ", ".join(map(str, FILTER_COUNTS[inputs])))
    index = {"Inputs": runs.inputs, "Filters": filters, "Step": runs.step}
    ratios = format_ratios(runs.seconds, runs.original)
    return pivot_cells(index, runs.backend + ", " + runs.variant, ratios)


FUSION_CASES = create_grid(
    backend=["tensorflow", "jax"], inputs=FILTER_COUNTS, step=["Training", "Inference"]
)
STUDIES = [
    Study("swap", create_grid(model=IMAGE_SIZES), measure_application, format_applications),
    Study(
        "swap.call", create_grid(model=["ResNet50", "InceptionV3"]), create_timer(create_copy_calls)
    ),
    Study("swap.fusion", FUSION_CASES, create_timer(create_fusion_steps, 8), format_fusion),
]
