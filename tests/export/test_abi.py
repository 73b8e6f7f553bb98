"""The hand-declared ONNX Runtime interface against the real header.

No package of LiteRT or TensorFlow ships the delegate's headers. The other tests cover that
interface by running it in both packages' interpreters.
"""

import os
from pathlib import Path

import pytest

from ordpool_keras.native.build import toolchain

VARIABLE = "ORDPOOL_ONNXRUNTIME_PREFIX"


@pytest.mark.skipif(
    not os.environ.get(VARIABLE), reason=f"needs {VARIABLE}, an installation of onnxruntime-cpp"
)
def test_onnxruntime_declarations_match_the_header():
    (header,) = Path(os.environ[VARIABLE]).glob("include/**/onnxruntime_c_api.h")
    flags = [*toolchain.LANGUAGE_FLAGS, f"-I{header.parent}", "-fsyntax-only"]
    source = Path(__file__).with_name("check_onnxruntime_abi.cc")
    toolchain.run_command([*toolchain.find_compiler(), *flags, "-Wno-ignored-attributes", source])
