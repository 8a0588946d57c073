"""Times one LayerNorm-SwiGLU block in BF16 on a GPU: fp8serve beside its peers, in one run.

Every contender gets the same weights and inputs, and its answer is checked against FP32 before it
is timed. Prints Markdown. Needs only PyTorch.
"""

import argparse
import json
import os
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import gpu_peers as peers
import torch

# As in gpu_bench.cc.
INPUTS = 4
ROUNDS = 5
# Rounding four operands to E4M3 costs this block about 0.06. A wrong answer is far beyond.
MAX_ERROR = 0.1


@dataclass(frozen=True)
class Peer:
    name: str
    build: Callable[[peers.Block, torch.Tensor], peers.Forward]
    captured: bool = True  # in a CUDA graph, as ours is, so that Python's time does not count


PEERS = (
    Peer("PyTorch BF16", peers.bf16_eager),
    Peer("Transformer Engine", peers.transformer_engine, captured=False),
    Peer("two bare GEMMs", peers.bare_gemms),
    Peer("torch.compile FP8", peers.fp8_compiled),  # last, since it takes longest
)


def tensor_bytes(tensor: torch.Tensor) -> bytearray:
    data = bytearray(tensor.numel() * tensor.element_size())
    torch.frombuffer(data, dtype=tensor.dtype).copy_(tensor.flatten())
    return data


def write_model(folder: Path, block: peers.Block) -> None:
    hidden, ffn = block.fc2_weight.shape
    config = {"hidden_size": hidden, "ffn_hidden_size": ffn, "activation": "swiglu"}
    (folder / "config.json").write_text(json.dumps({"model_type": "layernorm_mlp", **config}))
    header, end = {}, 0
    for name, tensor in vars(block).items():
        begin, end = end, end + tensor.numel() * tensor.element_size()
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.writelines(tensor_bytes(tensor) for tensor in vars(block).values())


def check_answer(actual: torch.Tensor, expected: torch.Tensor) -> float:
    error = float((actual.to(expected).view_as(expected) - expected).norm() / expected.norm())
    if not error <= MAX_ERROR:
        raise ValueError(f"its answer is wrong by {error:.2g}")
    return error


def seconds_of(work: Callable[[], object], on_gpu: bool) -> float:
    if not on_gpu:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def time_forward(
    forward: peers.Forward, inputs: torch.Tensor, launches: int, captured: bool = True
) -> float:
    """Seconds for a launch, as the median of several rounds."""

    def calling(x: torch.Tensor) -> Callable[[], object]:
        if not (captured and x.is_cuda):
            return lambda: forward(x)
        forward(x)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            forward(x)
        replay: Callable[[], object] = graph.replay
        return replay

    calls = [calling(x) for x in inputs]

    def launch_all() -> None:
        for index in range(launches):
            calls[index % len(calls)]()

    rounds = [seconds_of(launch_all, inputs.is_cuda) for _ in range(ROUNDS + 1)]
    return statistics.median(rounds[1:]) / launches


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [headings, ["---:"] * len(headings), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


class Comparison:
    def __init__(self, options: argparse.Namespace) -> None:
        device = "cpu" if options.rehearse else "cuda"
        self.options = options
        self.block = peers.random_block(options.hidden, options.ffn, device)
        shape = (INPUTS, max(options.tokens), options.hidden)
        self.inputs = torch.randn(shape, device=device).bfloat16()
        self.expected = self.block.forward(self.inputs[0].float())
        self.device = ""
        self.bandwidth_table = ""
        self.ours: dict[int, dict[str, float]] = {}
        self.theirs: dict[tuple[Peer, int], float] = {}
        self.notes: dict[str, None] = {}

    def time_ours(self, folder: Path) -> None:
        write_model(folder, self.block)
        (folder / "inputs.bin").write_bytes(tensor_bytes(self.inputs))
        options = self.options
        command = [options.gpu_bench, folder, *map(str, [options.launches, *options.tokens])]
        libraries = {"LD_LIBRARY_PATH": options.library_path} if options.library_path else {}
        result = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | libraries)
        if result.returncode != 0:
            raise ValueError(f"gpu_bench exited with {result.returncode}")
        report = json.loads(result.stdout)
        self.device = report["device"]
        for tokens in options.tokens:
            data = bytearray((folder / f"output-{tokens}.bin").read_bytes())
            output = torch.frombuffer(data, dtype=torch.bfloat16)
            error = check_answer(output, self.expected[:tokens])
            self.ours[tokens] = report["seconds"][str(tokens)] | {"error": error}

    def time_peer(self, peer: Peer, tokens: int) -> None:
        inputs = self.inputs[:, :tokens].contiguous()
        try:
            forward = peer.build(self.block, inputs[0])
            check_answer(forward(inputs[0]), self.expected[:tokens])
            seconds = time_forward(forward, inputs, self.options.launches, peer.captured)
            self.theirs[peer, tokens] = seconds
        except ModuleNotFoundError as error:
            self.notes[f"{peer.name}: `{error.name}` is not installed."] = None
        except Exception as error:  # a peer may refuse a size or a GPU in any way it likes
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            self.notes[f"{peer.name} failed at {tokens} tokens: {reason}"] = None

    def times_table(self) -> str:
        rows = []
        for tokens, ours in self.ours.items():
            row = [str(tokens), f"{ours['error']:.3f}", f"{1e6 * ours['block']:.1f}"]
            row.append(f"{1e6 * ours['gemms']:.1f}")
            for peer in PEERS:
                seconds = self.theirs.get((peer, tokens))
                row.append(
                    f"{1e6 * seconds:.1f} ({seconds / ours['block']:.2f}x)" if seconds else "-"
                )
            rows.append(row)
        headings = ["tokens", "our error", "fp8serve", "its GEMMs", *(peer.name for peer in PEERS)]
        return table(headings, rows)

    def compare_bandwidths(self) -> None:
        """Each kernel reads BF16 and writes FP8, and its time includes the guard's launch."""
        tokens = max(self.ours)
        moved = {"norm": 3 * self.options.hidden, "activation": 5 * self.options.ffn}
        rows = []
        for kernel, bytes_per_token in moved.items():
            size = tokens * bytes_per_token
            sources = torch.ones((INPUTS, size // 2), dtype=torch.uint8, device=self.inputs.device)
            copy = time_forward(torch.empty_like(sources[0]).copy_, sources, self.options.launches)
            ours = self.ours[tokens][kernel]
            rates = [f"{size / seconds / 1e9:.0f}" for seconds in (ours, copy)]
            rows.append([kernel, *rates, f"{copy / ours:.0%}"])
        headings = [f"kernel, {tokens} tokens", "GB/s", "a copy of as many bytes", "share"]
        self.bandwidth_table = table(headings, rows)

    def report(self) -> str:
        options = self.options
        warning = "**A rehearsal: none of these times is a GPU's.**\n\n" if options.rehearse else ""
        return (
            f"{warning}{self.device}; PyTorch {torch.__version__}; "
            f"H = {options.hidden}, F = {options.ffn}, SwiGLU, BF16 in and out.\n"
            "Microseconds for a block; in brackets, how many times as fast fp8serve is.\n\n"
            f"{self.times_table()}\n{self.bandwidth_table}\n"
            + "".join(f"- {note}\n" for note in self.notes)
        )


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_options() -> argparse.Namespace:
    built = Path(__file__).resolve().parents[2] / "build" / "gpu_bench"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu-bench", type=Path, default=built, help="our side's program")
    parser.add_argument("--library-path", help="LD_LIBRARY_PATH for that program alone")
    parser.add_argument("--output", type=Path, help="also keep the results so far in this file")
    parser.add_argument("--hidden", type=positive, default=4096)
    parser.add_argument("--ffn", type=positive, default=14336)
    parser.add_argument("--tokens", type=positive, nargs="+", default=[1, 16, 128, 1024, 4096])
    parser.add_argument("--launches", type=positive, default=40, help="in each timed round")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="run the peers on the CPU, to try this script with the emulator",
    )
    options = parser.parse_args()
    if not os.access(options.gpu_bench, os.X_OK):
        parser.error(f"there is no program {options.gpu_bench}; build the target gpu_bench")
    return options


def main() -> int:
    options = parse_options()
    if not options.rehearse and not torch.cuda.is_available():
        print("compare.py: PyTorch finds no GPU", file=sys.stderr)
        return 1
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    comparison = Comparison(options)
    with tempfile.TemporaryDirectory() as folder:
        try:
            comparison.time_ours(Path(folder))
        except ValueError as error:
            print(f"compare.py: fp8serve failed: {error}", file=sys.stderr)
            return 1
    comparison.compare_bandwidths()
    for peer in PEERS:
        for tokens in options.tokens:
            print(f"timing {peer.name} at {tokens} tokens", file=sys.stderr)
            comparison.time_peer(peer, tokens)
            if options.output:
                options.output.write_text(comparison.report())
    print(comparison.report())
    return 0


if __name__ == "__main__":
    sys.exit(main())
