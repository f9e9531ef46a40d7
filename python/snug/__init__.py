"""Compiles a neural network into a program whose memory is planned to the byte, and runs it.

program = snug.compile("model.onnx", shapes={"x": (1, 3, 224, 224)}, arena_limit="2MiB")
outputs = program.run({"x": x})
"""

from ._library import Error, OverLimitError, UnsupportedError
from ._plan import Plan
from ._program import Program, compile

__all__ = ["Error", "OverLimitError", "Plan", "Program", "UnsupportedError", "compile"]
