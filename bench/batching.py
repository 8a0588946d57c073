"""Measures what batching gains, and what the server itself costs.

Usage: python bench/batching.py [--rounds N] [--seconds S]

Needs a build, and the packages of tests/requirements.txt. Rivals take turns, and each figure is
the median of the rounds. Exits with 1 if a target is missed.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "python"))

from mlp_models import MlpModel, relative_error, write_mlp_model
from serving import Server, run_cli

CLIENTS = 32
LEAST_BATCHING_GAIN = 4.0
MOST_ROUND_TRIP_RATIO = 1.5
IDLE_SECONDS = 10


def check_answer(server: Server, model: MlpModel) -> None:
    x = model.random_input(32)
    output = server.infer(model.folder.name, {"hidden_states": x}).as_numpy("output")
    bound = 1.15 * relative_error(model.block(x, fp8=True), model.expected(x))
    if relative_error(output, model.expected(x)) > bound:
        sys.exit(f"{model.folder.name} gives a wrong answer")


def take_turns(
    rivals: Sequence[Sequence[object]], rounds: int, seconds: float
) -> list[list[dict[str, Any]]]:
    """For each rival, which is the arguments of `fp8serve bench`, the result of each round."""
    results: list[list[dict[str, Any]]] = [[] for _ in rivals]
    for _ in range(rounds):
        for rival, own in zip(rivals, results, strict=True):
            printed = run_cli("bench", *rival, "--seconds", seconds, "--json").stdout
            own += json.loads(printed)["results"]
            if own[-1]["failures"]:
                sys.exit(f"bench {rival}: {own[-1]['failures']}")
    return results


def batching_gain(server: Server, model: MlpModel, rounds: int, seconds: float) -> float:
    """Also times the engine with no server, which is the most that batching could give."""
    served = [model.folder.name, "--server", server.address, "--tokens", 1, "--concurrency"]
    in_process = [model.folder, "--tokens"]
    rivals = [[*way, count] for way in (served, in_process) for count in (1, CLIENTS)]
    one, many, one_token, many_tokens = (
        statistics.median(result["tokens_per_second"] for result in results)
        for results in take_turns(rivals, rounds, seconds)
    )
    print(
        f"{model.folder.name}, H = 2048, F = 8192, one token a request: {one:.0f} requests/s from "
        f"1 client, {many:.0f} from {CLIENTS}: {many / one:.2f} times "
        f"(target: at least {LEAST_BATCHING_GAIN})\n"
        f"  with no server: {one_token:.0f} tokens/s in steps of 1, {many_tokens:.0f} in steps of "
        f"{CLIENTS}: {many_tokens / one_token:.2f} times"
    )
    return float(many / one)


def idle_cpu_share(server: Server) -> float:
    """The two scrapes count too."""
    before = server.metric("process_cpu_seconds_total")
    time.sleep(IDLE_SECONDS)
    return float(server.metric("process_cpu_seconds_total") - before) / IDLE_SECONDS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--seconds", type=float, default=0.5, help="of each turn")
    arguments = parser.parse_args()
    effort = (arguments.rounds, arguments.seconds)

    with tempfile.TemporaryDirectory() as folder:
        large = [
            write_mlp_model(Path(folder, "SwiGLU"), 2048, 8192, gated=True),
            write_mlp_model(Path(folder, "ReLU"), 2048, 8192),
        ]
        tiny = write_mlp_model(Path(folder, "tiny"), 32, 64)
        with Server(*(model.folder for model in (*large, tiny))) as server:
            for model in (*large, tiny):
                check_answer(server, model)
            gains = [batching_gain(server, model, *effort) for model in large]
            rivals = [
                [what, "--server", server.address, "--tokens", 1] for what in ("--live", "tiny")
            ]
            live, infer = (
                statistics.median(1000 * result["latency_ms"]["p50"] for result in results)
                for results in take_turns(rivals, *effort)
            )
            idle = idle_cpu_share(server)
            for event in server.events("using the CPU") + server.events("using a GPU"):
                print(event["description"])

    print(
        f"Round trip: {live:.0f} us for ServerLive, {infer:.0f} us for one token with H = 32, "
        f"F = 64: {infer / live:.2f} times (target: at most {MOST_ROUND_TRIP_RATIO})\n"
        f"Idle for {IDLE_SECONDS} s: {idle:.3%} of one CPU"
    )
    return int(min(gains) < LEAST_BATCHING_GAIN or infer / live > MOST_ROUND_TRIP_RATIO)


if __name__ == "__main__":
    sys.exit(main())
