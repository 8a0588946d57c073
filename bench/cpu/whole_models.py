"""Encoders through gRPC, against the peers in process."""

import copy
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers
from context import Context
from huggingface_hub import snapshot_download
from mlp_block import simulate_fp8
from peers import FP32_ERROR, ORT_FP32, OURS, TORCH_FP32, OnnxGraph, prepack
from report import Chart, Report, at_least, milliseconds
from serving import Server
from timing import Array, Contender, Outcome, compare, relative_error

MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased")
BATCHES = ((1, 16), (1, 128), (32, 128))
PEERS = (TORCH_FP32, ORT_FP32)
OUTPUT = "last_hidden_state"


def onnx_bert(model: Any) -> Callable[[Array], Array]:
    graph = OnnxGraph()
    epsilon = model.config.layer_norm_eps
    tables = model.embeddings
    x, _ = graph.add(
        "com.microsoft:EmbedLayerNormalization",
        graph.add("Cast", "input", to=6),  # INT32
        "",
        tables.word_embeddings.weight,
        tables.position_embeddings.weight + tables.token_type_embeddings.weight[0],
        "",
        tables.LayerNorm.weight,
        tables.LayerNorm.bias,
        outputs=2,
        epsilon=epsilon,
    )

    def add_and_normalize(branch: str, residual: str, output: Any) -> Any:
        product = graph.linear(branch, output.dense.weight)
        parameters = (output.LayerNorm.weight, output.LayerNorm.bias, output.dense.bias)
        operator = "com.microsoft:SkipLayerNormalization"
        return graph.add(operator, product, residual, *parameters, epsilon=epsilon)

    for layer in model.encoder.layer:
        qkv = [getattr(layer.attention.self, name) for name in ("query", "key", "value")]
        attended = graph.add(
            "com.microsoft:Attention",
            x,
            torch.cat([part.weight for part in qkv]).T,
            torch.cat([part.bias for part in qkv]),
            num_heads=model.config.num_attention_heads,
        )
        x = add_and_normalize(attended, x, layer.attention.output)
        fc1 = layer.intermediate.dense
        inner = graph.add("com.microsoft:BiasGelu", graph.linear(x, fc1.weight), fc1.bias)
        x = add_and_normalize(inner, x, layer.output)
    return graph.session(np.int64, ["batch", "length"], x)


def on_token_ids(model: Any) -> Callable[[Array], Array]:
    def run(ids: Array) -> Array:
        with torch.inference_mode():
            return model(torch.from_numpy(ids)).last_hidden_state.numpy()

    return run


def english_ids(tokenizer: Any, batch: int, length: int) -> Array:
    """Pieces of Python's reference manual, with no padding."""
    words = topics["specialnames"].split()
    texts = [" ".join(words[row * length : (row + 2) * length]) for row in range(batch)]
    return np.array(tokenizer(texts, truncation=True, max_length=length)["input_ids"])


def compare_model(context: Context, model_id: str, report: Report) -> dict[str, Outcome]:
    wanted = ["*.json", "vocab.txt", "model.safetensors"]
    folder = snapshot_download(model_id, allow_patterns=wanted)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.BertModel.from_pretrained(folder, add_pooling_layer=False).float().eval()
    simulation = on_token_ids(simulate_fp8(model))
    peers = [
        Contender(TORCH_FP32, on_token_ids(model), FP32_ERROR),
        Contender(TORCH_FP32, on_token_ids(prepack(copy.deepcopy(model))), FP32_ERROR),
        Contender(ORT_FP32, onnx_bert(model), FP32_ERROR),
    ]
    outcomes = {}
    with Server(f"model={folder}") as server:

        def ours(ids: Array) -> Array:
            return server.infer("model", {"input_ids": ids}, [OUTPUT]).as_numpy(OUTPUT)

        for batch, length in BATCHES:
            label = f"{batch} x {length}"
            if not context.wants(f"{model_id} {label}"):
                continue
            ids = english_ids(tokenizer, batch, length)
            # The simulation covers a few rows and has other scales, so the bound is a loose one.
            sample = ids[:4]
            bound = 1.5 * relative_error(simulation(sample), peers[0].run(sample))
            outcome = compare([*peers, Contender(OURS, ours, bound)], ids, context.rounds)
            outcomes[label] = outcome
            report.rows.append(
                [model_id.split("/")[1], label]
                + [milliseconds(outcome, name) for name in (OURS, *PEERS)]
                + at_least(outcome.speedup(OURS, PEERS), 1.3)
                + [f"{outcome.errors[OURS]:.1%}"]
            )
    return outcomes


def models(context: Context) -> Report:
    report = Report(["Model", "Tokens", OURS, *PEERS, "Speed-up", "Target", "Error"])
    panels = {
        model_id.split("/")[1]: compare_model(context, model_id, report)
        for model_id in MODELS
        if any(context.wants(f"{model_id} {batch} x {length}") for batch, length in BATCHES)
    }
    report.chart = Chart(panels, PEERS, [OURS, *PEERS])
    return report
