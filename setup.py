"""The package layout, which pyproject.toml cannot express. The metadata is in pyproject.toml."""

import tempfile

from setuptools import find_packages, setup

# A reused build directory would carry deleted C++ sources into the wheel, to be compiled there.
with tempfile.TemporaryDirectory() as build_directory:
    setup(
        # The command is beside the library, so that `ordpool --help` need not import Keras.
        packages=[*find_packages(include=["ordpool_*"]), "ordpool_keras.custom_ops"],
        package_dir={
            "ordpool_keras": "ordpool_keras",
            "ordpool_keras.custom_ops": "custom_ops",
            "ordpool_cli": "ordpool_cli",
        },
        options={"build": {"build_base": build_directory}},
    )
