"""ONNX models to graph IR."""

from tilery.frontends.onnx.errors import NeedsInputs, OnnxError
from tilery.frontends.onnx.graph import Graph
from tilery.frontends.onnx.importer import import_onnx
from tilery.frontends.onnx.registry import converter

__all__ = ["Graph", "NeedsInputs", "OnnxError", "converter", "import_onnx"]
