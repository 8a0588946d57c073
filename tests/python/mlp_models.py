"""Writes `layernorm_mlp` models with random weights, and computes their answers in float64."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

COMPUTE_DTYPES = {"FP32": np.float32, "FP16": np.float16, "BF16": ml_dtypes.bfloat16}
# The bounds on a block with no FP8.
FLOAT_BOUNDS = {"FP32": 1e-5, "FP16": 3e-3, "BF16": 2e-2}


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    assert actual.shape == expected.shape
    return float(np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected))


def _through_e4m3(values: np.ndarray) -> np.ndarray:
    scale = 448 / np.abs(values).max()
    return (values * scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float64) / scale


@dataclass
class MlpModel:
    """A stack of ReLU or SwiGLU blocks, with residuals if there is more than one."""

    folder: Path
    hidden_size: int
    layers: list[dict[str, np.ndarray]]
    gated: bool = False

    def random_input(self, *token_shape: int, seed: int = 0, dtype: Any = np.float32) -> np.ndarray:
        shape = (*token_shape, self.hidden_size)
        return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)

    def normalized(self, x: np.ndarray, layer: int = 0) -> np.ndarray:
        centred = x.astype(np.float64) - x.astype(np.float64).mean(-1, keepdims=True)
        unit = centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5)
        weights = self.layers[layer]
        return unit * weights["layer_norm_weight"] + weights["layer_norm_bias"]

    def block(self, x: np.ndarray, layer: int = 0, fp8: bool = False) -> np.ndarray:
        """With `fp8`, each GEMM's operands go through E4M3, scaled by their own amax."""
        weights = self.layers[layer]
        cast = _through_e4m3 if fp8 else np.asarray
        inner = cast(self.normalized(x, layer)) @ cast(weights["fc1_weight"]).T
        inner = inner + weights["fc1_bias"]
        if self.gated:
            gate, value = np.split(inner, 2, axis=-1)
            inner = gate / (1 + np.exp(-gate)) * value
        else:
            inner = np.maximum(inner, 0)
        return cast(inner) @ cast(weights["fc2_weight"]).T + weights["fc2_bias"]

    def expected(self, x: np.ndarray) -> np.ndarray:
        if len(self.layers) == 1:
            return self.block(x)
        x = x.astype(np.float64)
        for layer in range(len(self.layers)):
            x = x + self.block(x, layer)
        return x


def write_mlp_model(
    folder: Path,
    hidden_size: int = 32,
    ffn_hidden_size: int = 64,
    num_layers: int = 1,
    seed: int = 0,
    gated: bool = False,
    **options: Any,
) -> MlpModel:
    """The file holds FP32. `options` go to fp8serve.json; linear_dtype="keep" means no FP8."""
    random = np.random.default_rng(seed)

    def normal(deviation: float, *shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32) * np.float32(deviation)

    fc1_outputs = 2 * ffn_hidden_size if gated else ffn_hidden_size
    layers = [
        {
            "layer_norm_weight": 1 + normal(0.1, hidden_size),
            "layer_norm_bias": normal(0.1, hidden_size),
            "fc1_weight": normal(hidden_size**-0.5, fc1_outputs, hidden_size),
            "fc1_bias": normal(0.1, fc1_outputs),
            "fc2_weight": normal(ffn_hidden_size**-0.5, hidden_size, ffn_hidden_size),
            "fc2_bias": normal(0.1, hidden_size),
        }
        for _ in range(num_layers)
    ]
    config = {
        "model_type": "layernorm_mlp",
        "hidden_size": hidden_size,
        "ffn_hidden_size": ffn_hidden_size,
        "num_layers": num_layers,
        "activation": "swiglu" if gated else "relu",
        "residual": num_layers > 1,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "fp8serve.json").write_text(json.dumps(options))
    tensors = {
        f"layers.{index}.{name}": values
        for index, layer in enumerate(layers)
        for name, values in layer.items()
    }
    save_file(tensors, folder / "model.safetensors")
    return MlpModel(folder, hidden_size, layers, gated)
