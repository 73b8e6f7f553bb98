import http.server
import shutil
import threading

import numpy as np
import pytest

from ordpool_keras.experiments import load_dataset


def test_digits():
    digits = load_dataset("digits")
    assert (len(digits.train), len(digits.test), digits.input_shape) == (1433, 364, (8, 8, 1))
    assert digits.train.images.max() == 255


@pytest.mark.integration
@pytest.mark.tensorflow
class TestTensorFlowDatasets:
    @pytest.fixture(autouse=True)
    def offline(self, tmp_path, monkeypatch):
        monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
        monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)

    @pytest.fixture
    def unavailable_server(self, monkeypatch):
        """Replaces CMATERdb's download site, and answers every request with 503."""

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                server.requests += 1
                self.send_error(503)

        server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
        server.requests = 0
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for split in ("TRAINING", "TESTING"):
            monkeypatch.setattr(
                f"tensorflow_datasets.image_classification.cmaterdb._CMATERDB_{split}_URL",
                f"http://127.0.0.1:{server.server_port}/{split}",
            )
        threading.Thread(target=server.serve_forever).start()
        with server:
            yield server
            server.shutdown()

    def test_gives_the_images_of_the_source_files(self, tmp_path, shared):
        source = shared / "data/cmaterdb/telugu"
        (tmp_path / "downloads/manual").mkdir(parents=True)
        for file in source.iterdir():
            shutil.copyfile(file, tmp_path / "downloads/manual" / file.name)
        named, direct = load_dataset("cmaterdb/telugu"), load_dataset(source)

        def examples(split):
            return sorted(zip(split.labels, map(np.ndarray.tobytes, split.images), strict=True))

        assert examples(named.train) == examples(direct.train)
        assert examples(named.test) == examples(direct.test)

    @pytest.fixture
    def load_generated(self, tmp_path, monkeypatch):
        """Loads a data set whose splits have an image of each given brightness."""
        import tensorflow_datasets as tfds

        def load(**brightnesses):
            class Dots(tfds.core.GeneratorBasedBuilder, skip_registration=True):
                VERSION = tfds.core.Version("1.0.0")

                def _info(self):
                    image, label = tfds.features.Image(), tfds.features.ClassLabel(num_classes=2)
                    features = tfds.features.FeaturesDict({"image": image, "label": label})
                    return tfds.core.DatasetInfo(builder=self, features=features)

                def _split_generators(self, manager):
                    return {k: self._generate_examples(v) for k, v in brightnesses.items()}

                def _generate_examples(self, values):
                    for key, value in enumerate(values):
                        yield key, {"image": np.full((2, 2, 3), value, "uint8"), "label": value % 2}

            monkeypatch.setattr(tfds, "builder", lambda name: Dots(data_dir=tmp_path))
            return load_dataset("dots", progress=False)

        return load

    def test_splits_are_used_or_reported(self, load_generated):
        dots = load_generated(train=range(6), val=range(4), test=range(2), extra=range(3))
        assert (len(dots.train), len(dots.validation), len(dots.test)) == (6, 4, 2)
        assert dots.notes == ("Not used, splits (1): extra",)

    def test_held_out_split_shares_no_image(self, load_generated):
        dots = load_generated(train=[*range(10)] * 3)
        assert (len(dots.train), len(dots.test)) == (24, 6)
        assert not set(dots.train.images.flat) & set(dots.test.images.flat)

    def test_failed_download(self, unavailable_server):
        with pytest.raises(OSError, match=r"Could not download.*cmaterdb/bangla.*503"):
            load_dataset("cmaterdb/bangla")
        assert unavailable_server.requests <= 8

    @pytest.mark.parametrize(
        ("name", "hint"),
        [("fashon_mnist", "fashion_mnist"), ("cmaterdb/x", "x not found"), ("my photos", "")],
    )
    def test_unknown_name(self, name, hint):
        with pytest.raises(ValueError, match=f"neither a file.*{hint}"):
            load_dataset(name)

    def test_non_image_data_set_raises_value_error(self):
        with pytest.raises(ValueError, match="not an image classification"):
            load_dataset("iris")
