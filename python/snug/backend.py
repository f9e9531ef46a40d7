"""snug behind the standard `onnx.backend` interface."""

from typing import Any

import onnx
from onnx.backend import base

from ._ports import as_array
from ._program import Program, compile


class BackendRep(base.BackendRep):
    def __init__(self, program: Program, output_names: list[str]) -> None:
        self.program, self._output_names = program, output_names

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict by name, a list in the model's order, or a single array."""
        if not isinstance(inputs, dict):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            inputs = dict(zip(self.program.input_names, values, strict=True))
        outputs = self.program.run(inputs)
        return base.namedtupledict("Outputs", self._output_names)(*(outputs[name] for name in self._output_names))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return base.Device(device).type == base.DeviceType.CPU

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Keyword arguments are those of `snug.compile`."""
        program = compile(model, device="cpu" if cls.supports_device(device) else "cuda", **kwargs)
        return BackendRep(program, [output.name for output in model.graph.output])

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        helper = onnx.helper
        arrays = dict(zip(filter(None, node.input), map(as_array, inputs), strict=True))
        ports = [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for n, a in arrays.items()
        ]
        graph = helper.make_graph([node], node.op_type, ports, [onnx.ValueInfoProto(name=n) for n in node.output if n])
        opset = helper.make_opsetid("", kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device, **kwargs).run(arrays)


prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
