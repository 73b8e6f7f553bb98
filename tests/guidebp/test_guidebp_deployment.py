import functools
import itertools

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ordpool_keras as opk
from tests.guidebp.examples import build_guidebp_model, create_blobs, create_linear_branches
from tests.support import run_python, to_numpy

pytestmark = pytest.mark.tensorflow


def test_xla_training_on_tf_data_matches_graph_training():
    import tensorflow as tf

    x, y = create_blobs()
    batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(8)
    outputs = []
    for jit in (False, True):
        model = build_guidebp_model("strong")
        model.compile(opk.optimizers.AdaBound(0.1), metrics=["accuracy"], jit_compile=jit)
        monitor = opk.callbacks.BranchMonitor(batches)
        logs = model.fit(batches, epochs=2, shuffle=False, callbacks=[monitor], verbose=0).history
        assert model.jit_compile == jit
        outputs.append([*model.predict(x, verbose=0).flat, *np.ravel(list(logs.values()))])
    assert_allclose(*outputs, atol=1e-4)


@pytest.mark.integration
def test_saved_models_run_and_differentiate_without_the_package(tmp_path):
    import tensorflow as tf

    x, y = create_blobs(24)
    x, y = x.reshape(2, 3, 4, 6), y.reshape(2, 3, 4)
    model = build_guidebp_model(shape=(None, None, 6))
    model.compile(jit_compile=True)
    model.fit(x, y, verbose=0)
    model.predict(x, verbose=0)
    for mode in ("mean", "strong"):
        model.inference = mode
        model.export(tmp_path / mode, verbose=False)
        tf.saved_model.save(model, tmp_path / f"{mode}_raw")
        inputs = tf.constant(x)
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = model(inputs)
        np.savez(tmp_path / mode, x=x, outputs=outputs, gradient=tape.gradient(outputs, inputs))
    code = """
        import sys
        sys.modules["ordpool_keras"] = None
        import numpy as np, tensorflow as tf

        for name in ("mean", "mean_raw", "strong", "strong_raw"):
            expected = np.load(name.removesuffix("_raw") + ".npz")
            loaded, x = tf.saved_model.load(name), tf.constant(expected["x"])
            with tf.GradientTape() as tape:
                tape.watch(x)
                [outputs] = loaded.signatures["serving_default"](x).values()
            np.testing.assert_allclose(outputs, expected["outputs"], atol=1e-5)
            np.testing.assert_allclose(tape.gradient(outputs, x), expected["gradient"], atol=1e-5)
    """
    run_python(code, cwd=tmp_path)


def run_saved_model(path, x):
    import tensorflow as tf

    loaded = tf.saved_model.load(path)
    return loaded.serve(x).numpy()


def run_litert(path, x):
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(path).get_signature_runner()  # has the builtin ops only
    [outputs] = runner(**create_feed(runner.get_input_details(), x)).values()
    return outputs


def run_onnx(path, x):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return session.run(None, create_feed([tensor.name for tensor in session.get_inputs()], x))[0]


def create_feed(names, x):
    return {name: x[name] if isinstance(x, dict) else x for name in names}


FORMATS = {
    "tf_saved_model": ("served", run_saved_model),
    "litert": ("model.tflite", run_litert),
    "onnx": ("model.onnx", run_onnx),
}


def export_and_load(model, export_format, directory):
    name, run = FORMATS[export_format]
    model.export(str(directory / name), format=export_format, verbose=False)
    return functools.partial(run, str(directory / name))


@pytest.mark.integration
@pytest.mark.parametrize("export_format", ["litert", "onnx"])
def test_converted_models_match_in_their_interpreters(export_format, tmp_path):
    x = {"features": create_blobs()[0], "present": np.arange(16)[:, None] >> np.arange(4) & 1 > 0}
    inputs, branches = create_linear_branches(name="features")
    inputs = {"features": inputs, "present": keras.Input((4,), dtype="bool", name="present")}
    settings = itertools.product(["mean", "strong"], [None, inputs["present"]], [False, True])
    outputs = [opk.models.GuideBPModel(inputs, branches, *setting).output for setting in settings]
    model = keras.Model(inputs, keras.layers.Concatenate()(outputs))
    expected = to_numpy(model(x))
    assert_allclose(export_and_load(model, export_format, tmp_path)(x), expected, atol=1e-5)


@pytest.mark.integration
@pytest.mark.parametrize("export_format", FORMATS)
def test_exports_ignore_absent_inputs(export_format, tmp_path):
    inputs = {
        "features": keras.Input((6,), name="features"),
        "present": keras.Input((2,), dtype="bool", name="present"),
        "tokens": keras.Input((3,), dtype="int32", name="tokens"),
    }
    embedded = keras.layers.Flatten()(keras.layers.Embedding(5, 2)(inputs["tokens"]))
    branches = [keras.layers.Dense(4)(x) for x in (inputs["features"], embedded)]
    model = opk.models.GuideBPModel(inputs, branches, present=inputs["present"])
    present = np.array([[True, True], [True, False], [False, True]])
    x = {"features": create_blobs(3)[0], "present": present, "tokens": np.full((3, 3), 2, "int32")}
    expected = to_numpy(model(x))
    x["features"][2], x["tokens"][1] = np.nan, 1000
    assert_allclose(export_and_load(model, export_format, tmp_path)(x), expected, atol=1e-5)


@pytest.mark.integration
def test_exported_model_classifies_with_either_modality(shared, tmp_path):
    pytest.importorskip("pandas")
    from benchmarks.studies.guidebp import modalities as task

    data = task.create_dataset(shared / "data", seed=0)
    keras.utils.set_random_seed(0)
    model = task.build_model(False, data.input_shape, 10)
    model.compile("adam", steps_per_execution=50)
    model.fit([*data.train.inputs, data.train.present], data.train.labels, 50, 15, verbose=0)
    present = np.repeat(list(task.CONDITIONS.values()), len(data.test), axis=0)
    x = {"present": present}
    for name, flags in zip(data.input_names, present.T, strict=True):
        x[name] = np.concatenate([data.test.images[name]] * len(task.CONDITIONS))
        x[name][~flags] = np.nan
    served = keras.Model({tensor.name: tensor for tensor in model.inputs}, model.output)
    served(x)
    for export_format in FORMATS:
        predictions = export_and_load(served, export_format, tmp_path)(x).argmax(-1)
        both, image, sound = (predictions.reshape(3, -1) == data.test.labels).mean(axis=1)
        assert both > 0.85 and image > 0.8 and sound > 0.4


@pytest.mark.integration
def test_two_mirrored_devices_match_single_device(request):
    code = """
        import numpy as np, tensorflow as tf
        [cpu] = tf.config.list_physical_devices("CPU")
        devices = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, devices)
        import ordpool_keras as opk
        from tests.guidebp.examples import create_blobs, build_guidebp_model

        x, y = create_blobs()
        results = []
        mirrored = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        for strategy in tf.distribute.get_strategy(), mirrored:
            with strategy.scope():
                model = build_guidebp_model(count=2)
                model.compile(opk.optimizers.AdaBound(0.1), metrics=[opk.metrics.BranchAccuracy(1)])
            monitor = opk.callbacks.BranchMonitor(x, y, prefix="monitor_")
            logs = model.fit(x, y, 8, 2, 0, [monitor], shuffle=False).history
            model.inference = "strong"
            outputs = model.predict(x[:9], 8, verbose=0)  # leaves one replica an empty batch
            results.append([*model.get_weights(), *logs.values(), outputs])
        for expected, actual in zip(*results, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5)
    """
    run_python(code, cwd=request.config.rootpath)
