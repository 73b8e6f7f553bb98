"""LiteRT and ONNX files, and the plug-ins that run their pooling layers on the kernel."""

from ordpool_keras.export.conversion import export_model
from ordpool_keras.export.plugins import build_plugin

__all__ = ["build_plugin", "export_model"]
