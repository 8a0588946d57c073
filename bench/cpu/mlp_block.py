"""One LayerNorm-MLP block with random weights, for each runtime."""

import copy
import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from peers import OnnxGraph
from safetensors.torch import save_file
from timing import Array

EPSILON = 1e-5


@dataclass(frozen=True)
class Shape:
    """Gated: RMSNorm, SwiGLU and no biases, as in Llama. Otherwise as in GPT-2."""

    hidden: int
    inner: int
    gated: bool

    def __str__(self) -> str:
        return f"{self.hidden} x {self.inner} {'SwiGLU' if self.gated else 'GELU'}"

    @property
    def weights(self) -> int:
        return (3 if self.gated else 2) * self.hidden * self.inner


LARGE = Shape(4096, 14336, gated=True)
MEDIUM = Shape(2048, 8192, gated=True)
SMALL = Shape(768, 3072, gated=False)


def through_e4m3(values: torch.Tensor) -> torch.Tensor:
    scale = 448 / values.abs().max()
    return (values * scale).to(torch.float8_e4m3fn).float().div_(scale)


def simulate_fp8(module: torch.nn.Module) -> torch.nn.Module:
    """A copy with one E4M3 scale for each linear layer's weight, and one for its input."""
    simulated = copy.deepcopy(module)
    for linear in simulated.modules():
        if isinstance(linear, torch.nn.Linear):
            linear.weight.copy_(through_e4m3(linear.weight))
            linear.register_forward_pre_hook(lambda _, inputs: through_e4m3(inputs[0]))
    return simulated


class Block(torch.nn.Module):
    """FP32 parameters that BF16 holds exactly, so that every runtime has the same ones."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        hidden, inner, gated = shape.hidden, shape.inner, shape.gated
        self.norm = (torch.nn.RMSNorm if gated else torch.nn.LayerNorm)(hidden, EPSILON)
        with torch.device("meta"):
            self.fc1 = torch.nn.Linear(hidden, 2 * inner if gated else inner, bias=not gated)
            self.fc2 = torch.nn.Linear(inner, hidden, bias=not gated)
        self.to_empty(device="cpu")
        generator = torch.Generator().manual_seed(hidden)
        for name, parameter in self.named_parameters():
            parameter.normal_(1 if name == "norm.weight" else 0, 0.02, generator=generator)
            parameter.copy_(parameter.bfloat16())

    def activate(self, x: torch.Tensor) -> torch.Tensor:
        if not self.shape.gated:
            return torch.nn.functional.gelu(x, approximate="tanh")
        gate, up = x.chunk(2, dim=-1)
        return torch.nn.functional.silu(gate).mul_(up)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.fc2(self.activate(self.fc1(self.norm(x))))

    def int8(self) -> Callable[[Array], Array]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # it is deprecated, with no successor in PyTorch itself
            settings = {torch.nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}
            return on_arrays(torch.ao.quantization.quantize_dynamic(self, settings))

    def onnx(self) -> Callable[[Array], Array]:
        graph = OnnxGraph()
        if self.shape.gated:
            x = graph.add(
                "SimplifiedLayerNormalization", "input", self.norm.weight, epsilon=EPSILON
            )
            gate, up = (graph.linear(x, half) for half in self.fc1.weight.chunk(2))
            x = graph.add("Mul", graph.add("com.microsoft:QuickGelu", gate, alpha=1.0), up)
        else:
            norm = (self.norm.weight, self.norm.bias)
            x = graph.add("LayerNormalization", "input", *norm, epsilon=EPSILON)
            x = graph.add("com.microsoft:FastGelu", graph.linear(x, self.fc1.weight), self.fc1.bias)
        output = graph.linear(x, self.fc2.weight, self.fc2.bias)
        return graph.session(np.float32, ["tokens", self.shape.hidden], output)

    def save(self, folder: Path) -> Path:
        """Writes a BF16 checkpoint for fp8serve."""
        folder.mkdir(exist_ok=True)
        tensors = {
            name.replace("norm", "layer_norm").replace(".", "_"): parameter.bfloat16()
            for name, parameter in self.named_parameters()
        }
        save_file(tensors, folder / "model.safetensors")
        config = {
            "model_type": "layernorm_mlp",
            "hidden_size": self.shape.hidden,
            "ffn_hidden_size": self.shape.inner,
            "normalization": "rmsnorm" if self.shape.gated else "layernorm",
            "activation": "swiglu" if self.shape.gated else "gelu",
        }
        (folder / "config.json").write_text(json.dumps(config))
        return folder


def on_arrays(
    module: torch.nn.Module, dtype: torch.dtype = torch.float32
) -> Callable[[Array], Array]:
    def run(rows: Array) -> Array:
        with torch.inference_mode():
            return module(torch.from_numpy(rows).to(dtype)).float().numpy()

    return run


def random_rows(tokens: int, hidden: int) -> Array:
    """Fewer tokens are a prefix of more, so a delayed scale is that of the longest so far."""
    return np.random.default_rng(0).standard_normal((tokens, hidden), dtype=np.float32)
