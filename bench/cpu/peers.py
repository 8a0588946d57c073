"""What the peers need to run at their best."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from timing import THREADS, Array

OURS = "fp8serve"
TORCH_FP32 = "PyTorch FP32"
TORCH_BF16 = "PyTorch BF16"
ORT_FP32 = "ONNX Runtime FP32"
TORCH_INT8 = "PyTorch INT8"

FP32_ERROR = 1e-4


class PrepackedLinear(torch.nn.Module):
    """A linear layer on oneDNN with its weight packed ahead, as torch.compile freezes one.

    On some CPUs and shapes that beats the default, MKL, so both are timed.
    """

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), None)
        self.offsets = None if linear.bias is None else linear.bias.detach()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.offsets, "none", [], "")


def prepack(module: torch.nn.Module) -> torch.nn.Module:
    """Replaces the module's linear layers, in place."""
    for name, child in module.named_children():
        is_linear = isinstance(child, torch.nn.Linear)
        setattr(module, name, PrepackedLinear(child) if is_linear else prepack(child))
    return module


class OnnxGraph:
    """Builds a graph from ONNX Runtime's fused operators, as its transformer optimiser would."""

    def __init__(self) -> None:
        self._nodes: list[Any] = []
        self._constants: dict[str, Array] = {}

    def add(
        self, operator: str, *inputs: str | torch.Tensor, outputs: int = 1, **options: Any
    ) -> Any:
        """Returns the name of the output, or a list of them. A tensor becomes a constant."""
        names = [f"value{len(self._nodes)}_{i}" for i in range(outputs)]
        domain, _, operator = operator.rpartition(":")
        sources = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        self._nodes.append(
            onnx.helper.make_node(operator, sources, names, domain=domain, **options)
        )
        return names[0] if outputs == 1 else names

    def linear(self, x: str, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        product = self.add("MatMul", x, weight.T)
        return product if bias is None else self.add("Add", product, bias)

    def session(
        self, input_type: type, input_shape: list[str | int], output: str
    ) -> Callable[[Array], Array]:
        """A function from the graph's one input, named "input", to `output`."""
        element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(input_type))
        graph = onnx.helper.make_graph(
            self._nodes,
            "peer",
            [onnx.helper.make_tensor_value_info("input", element, input_shape)],
            [onnx.helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None)],
            [onnx.numpy_helper.from_array(x, name) for name, x in self._constants.items()],
        )
        versions = [onnx.helper.make_opsetid("", 20), onnx.helper.make_opsetid("com.microsoft", 1)]
        model = onnx.helper.make_model(graph, opset_imports=versions, ir_version=10)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        return lambda inputs: session.run(None, {"input": inputs})[0]

    def _constant(self, tensor: torch.Tensor) -> str:
        name = f"constant{len(self._constants)}"
        self._constants[name] = tensor.detach().contiguous().numpy()
        return name
