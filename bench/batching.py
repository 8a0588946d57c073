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
    server: Server, rivals: Sequence[str], rounds: int, seconds: float
) -> list[list[dict[str, Any]]]:
    """For each rival, which is the arguments of `fp8serve bench`, the result of each round."""
    common = ["--server", server.address, "--tokens", 1, "--seconds", seconds, "--json"]
    results: list[list[dict[str, Any]]] = [[] for _ in rivals]
    for _ in range(rounds):
        for rival, own in zip(rivals, results, strict=True):
            own += json.loads(run_cli("bench", *rival.split(), *common).stdout)["results"]
            if own[-1]["failures"]:
                sys.exit(f"bench {rival}: {own[-1]['failures']}")
    return results


def idle_cpu_share(server: Server) -> float:
    """The two scrapes count too."""
    before = server.metric("process_cpu_seconds_total")
    time.sleep(IDLE_SECONDS)
    return float(server.metric("process_cpu_seconds_total") - before) / IDLE_SECONDS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="of each turn")
    arguments = parser.parse_args()
    effort = (arguments.rounds, arguments.seconds)

    with tempfile.TemporaryDirectory() as folder:
        large = write_mlp_model(Path(folder, "large"), 2048, 8192)
        tiny = write_mlp_model(Path(folder, "tiny"), 32, 64)
        with Server(large.folder, tiny.folder) as server:
            for model in (large, tiny):
                check_answer(server, model)
            one, many = (
                statistics.median(result["requests_per_second"] for result in results)
                for results in take_turns(server, ["large", "large --concurrency 32"], *effort)
            )
            live, infer = (
                statistics.median(1000 * result["latency_ms"]["p50"] for result in results)
                for results in take_turns(server, ["--live", "tiny"], *effort)
            )
            idle = idle_cpu_share(server)
            for event in server.events("using the CPU") + server.events("using a GPU"):
                print(event["description"])

    print(
        f"One token a request, H = 2048, F = 8192: {one:.0f} requests/s from 1 client, "
        f"{many:.0f} from 32: {many / one:.2f} times (target: at least {LEAST_BATCHING_GAIN})\n"
        f"Round trip: {live:.0f} us for ServerLive, {infer:.0f} us for one token with H = 32, "
        f"F = 64: {infer / live:.2f} times (target: at most {MOST_ROUND_TRIP_RATIO})\n"
        f"Idle for {IDLE_SECONDS} s: {idle:.3%} of one CPU"
    )
    return int(many / one < LEAST_BATCHING_GAIN or infer / live > MOST_ROUND_TRIP_RATIO)


if __name__ == "__main__":
    sys.exit(main())
