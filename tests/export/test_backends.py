import keras
import pytest

import ordpool_keras as opk
from tests.export.support import FORMATS


@pytest.mark.skipif(keras.backend.backend() == "tensorflow", reason="needs another backend")
@pytest.mark.parametrize("format", FORMATS)
def test_other_backends_raise_value_error(format, tmp_path):
    model = keras.Sequential([keras.Input((4, 3)), opk.layers.OrdinalPooling1D(2)])
    with pytest.raises(ValueError, match="KERAS_BACKEND=tensorflow"):
        opk.export.export_model(model, tmp_path / "model", format)
    assert not any(tmp_path.iterdir())
