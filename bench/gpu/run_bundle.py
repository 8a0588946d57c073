#!/usr/bin/env python3
"""Checks and times fp8serve on this host's first GPU, within 8 minutes, and writes a report.

Runs the tests, compute-sanitizer, a gRPC round trip and the benchmark. Exits with 0 if all of them
ran and passed. This is the command `run` of the folder that scripts/gpu-bundle makes.
"""

import argparse
import array
import contextlib
import importlib.util
import json
import math
import os
import random
import shutil
import signal
import struct
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
TESTS = ("kernels_test", "engine_test", "families_test", "cuda_test")
SANITIZERS = ("memcheck", "racecheck", "synccheck")
# A part of kernels_test that reaches every kernel, since a sanitizer slows them many times.
SANITIZED = "*ProgramTest*:*FaultTest*:*LinearTest.EveryRouteAdds*:*AttendTest*:*PoolTest*"
# Seconds for each stage. Together they are under 8 minutes.
LIMITS = {"device": 20, "tests": 120, "sanitizers": 80, "round trip": 50, "benchmark": 200}
REHEARSAL_SLOWDOWN = 10
DEMO_HIDDEN_SIZE = 512
ROUND_TRIP_TOKENS = 16
# The CPU and the GPU follow one recipe, whose own error on the demo model is several times this.
MAX_ROUND_TRIP_DIFFERENCE = 0.02


@dataclass
class Result:
    name: str
    verdict: str  # "passed", or why not
    seconds: float = 0
    log: Path | None = None

    @property
    def passed(self) -> bool:
        return self.verdict == "passed"


def cuda_folders() -> list[Path]:
    """The toolkit, or else the copy of its libraries that PyTorch installs."""
    folders = [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))]
    wheels = importlib.util.find_spec("nvidia")
    if wheels is not None:
        folders += [Path(place, "cu13") for place in wheels.submodule_search_locations or []]
    return folders


def library_path() -> str:
    cuda = [folder / name for folder in cuda_folders() for name in ("lib64", "lib")]
    inherited = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    places = [BUNDLE / "lib", *filter(None, inherited), *filter(Path.is_dir, cuda)]
    return ":".join(map(str, places))


def write_npy(path: Path, rows: int, values: "array.array[float]") -> None:
    shape = (rows, len(values) // rows)
    header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}".ljust(117) + "\n"
    start = b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header))
    path.write_bytes(start + header.encode() + values.tobytes())


def read_npy(path: Path) -> "array.array[float]":
    data = path.read_bytes()
    return array.array("f", data[10 + struct.unpack_from("<H", data, 8)[0] :])


class Session:
    def __init__(self, output: Path, rehearse: bool) -> None:
        self.output = output
        self.rehearse = rehearse
        slowdown = REHEARSAL_SLOWDOWN if rehearse else 1
        self.limits = {stage: seconds * slowdown for stage, seconds in LIMITS.items()}
        # Only for our programs: PyTorch must not meet the bundle's libraries.
        self.environment = os.environ | {
            "LD_LIBRARY_PATH": library_path(),
            "FP8SERVE_TEST_DEVICE": "cuda",
            "FP8SERVE_FIXTURES": str(BUNDLE / "fixtures"),
        }

    def log_of(self, name: str) -> Path:
        return self.output / f"{name.replace(' ', '-')}.log"

    @contextlib.contextmanager
    def started(
        self, name: str, command: Sequence[object], ours: bool = True
    ) -> Iterator["subprocess.Popen[bytes]"]:
        """The process and its children end with the block."""
        with self.log_of(name).open("wb") as log:
            process = subprocess.Popen(
                [str(word) for word in command],
                env=self.environment if ours else None,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def run(self, name: str, command: Sequence[object], limit: float, ours: bool = True) -> Result:
        began = time.monotonic()
        with self.started(name, command, ours) as process:
            try:
                code = process.wait(limit)
                verdict = "passed" if code == 0 else f"failed with exit code {code}"
            except subprocess.TimeoutExpired:
                verdict = f"stopped after {limit:.0f} s"
        return Result(name, verdict, time.monotonic() - began, self.log_of(name))

    def run_together(self, commands: dict[str, list[object]], limit: float) -> list[Result]:
        with ThreadPoolExecutor(len(commands)) as pool:
            return list(pool.map(lambda name: self.run(name, commands[name], limit), commands))

    def device(self) -> list[Result]:
        command = [BUNDLE / "bin/kernels_test", "--gtest_filter=*StreamTest.BuffersAreAligned*"]
        return [self.run("device", command, self.limits["device"])]

    def tests(self) -> list[Result]:
        commands: dict[str, list[object]] = {test: [BUNDLE / "bin" / test] for test in TESTS}
        return self.run_together(commands, self.limits["tests"])

    def sanitizers(self) -> list[Result]:
        places = [os.environ.get("PATH", ""), *(str(folder / "bin") for folder in cuda_folders())]
        program = shutil.which("compute-sanitizer", path=":".join(places))
        if program is None:
            return [Result("compute-sanitizer", "not run: it is not installed")]
        tested = [BUNDLE / "bin/kernels_test", f"--gtest_filter={SANITIZED}"]
        commands: dict[str, list[object]] = {
            tool: [program, "--tool", tool, "--error-exitcode", 1, *tested] for tool in SANITIZERS
        }
        return self.run_together(commands, self.limits["sanitizers"])

    def answer_over_grpc(self, device: str, deadline: float) -> "array.array[float]":
        name, binary = f"server on {device}", BUNDLE / "bin/fp8serve"
        command = [binary, "serve", "--demo", "--device", device, "--max-batch-tokens", 16]
        command += ["--grpc-port", 0, "--metrics-port", 0, "--log-format", "json"]
        with self.started(name, command) as server:
            events: dict[str, dict[str, str]] = {}
            while "ready" not in events:
                if server.poll() is not None or time.monotonic() > deadline:
                    raise ValueError(f"the {name} did not start; see {self.log_of(name).name}")
                time.sleep(0.05)
                lines = self.log_of(name).read_text(errors="replace").split("\n")[:-1]
                parsed = (json.loads(line) for line in lines if line.startswith("{"))
                events = {event["message"]: event for event in parsed}
            answer = self.output / f"output-{device}.npy"
            client = [binary, "infer", "demo", "--server", events["listening"]["grpc"]]
            client += ["--input", self.output / "input.npy", "--output", answer]
            call = self.run(f"client of {device}", client, deadline - time.monotonic())
        if not call.passed:
            raise ValueError(f"the {call.name} {call.verdict}")
        return read_npy(answer)

    def round_trip(self) -> list[Result]:
        """The demo model's answer from the GPU against that from the CPU."""
        began = time.monotonic()
        generator = random.Random(0)
        values = (generator.gauss(0, 1) for _ in range(ROUND_TRIP_TOKENS * DEMO_HIDDEN_SIZE))
        write_npy(self.output / "input.npy", ROUND_TRIP_TOKENS, array.array("f", values))
        try:
            deadline = began + self.limits["round trip"]
            actual, expected = (self.answer_over_grpc(each, deadline) for each in ("cuda", "cpu"))
            difference = math.dist(actual, expected) / math.hypot(*expected)
            if not difference <= MAX_ROUND_TRIP_DIFFERENCE:
                raise ValueError(f"the answer differs from the CPU's by {difference:.2g}")
            verdict = "passed"
        except ValueError as error:
            verdict = f"failed: {error}"
        return [Result("gRPC round trip", verdict, time.monotonic() - began)]

    def benchmark(self) -> list[Result]:
        if importlib.util.find_spec("torch") is None:
            return [Result("benchmark", f"not run: {sys.executable} has no PyTorch")]
        command: list[object] = [sys.executable, "-B", BUNDLE / "bench/compare.py"]
        command += ["--gpu-bench", BUNDLE / "bin/gpu_bench", "--library-path", library_path()]
        command += ["--output", self.output / "benchmark.md"]
        if self.rehearse:
            command += ["--rehearse", "--hidden", 64, "--ffn", 128, "--tokens", 16, "--launches", 4]
        return [self.run("benchmark", command, self.limits["benchmark"], ours=False)]

    def report(self, results: Sequence[Result]) -> str:
        lines = ["# fp8serve on a GPU", "", (BUNDLE / "lib/fp8serve/contents.txt").read_text()]
        if "FP8SERVE_CUDA_LIBRARY" in os.environ:
            lines.append(f"**The back end was {os.environ['FP8SERVE_CUDA_LIBRARY']}.**\n")
        if shutil.which("nvidia-smi"):
            query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv"]
            self.run("nvidia-smi", query, 5, ours=False)
            lines += ["```", self.log_of("nvidia-smi").read_text().strip(), "```", ""]
        lines += ["| Check | Result | Seconds |", "|---|---|---:|"]
        lines += [f"| {each.name} | {each.verdict} | {each.seconds:.0f} |" for each in results]
        if (self.output / "benchmark.md").exists():
            lines += ["", "## Benchmark", "", (self.output / "benchmark.md").read_text()]
        for result in results:
            if not result.passed and result.log is not None:
                end = result.log.read_text(errors="replace").splitlines()[-25:]
                lines += ["", f"## The end of {result.log.name}", "", "```", *end, "```"]
        return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="a new folder for report.md and the logs")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="for the emulator: more time, and a tiny benchmark with its peers on the CPU",
    )
    options = parser.parse_args()
    output = options.output or Path(time.strftime("gpu-report-%Y%m%d-%H%M%S"))
    try:
        output.mkdir(parents=True)
    except OSError as error:
        parser.error(f"cannot make the folder {output}: {error.strerror}")
    session = Session(output.resolve(), options.rehearse)
    results = session.device()
    if results[0].passed:
        for stage in (session.tests, session.sanitizers, session.round_trip, session.benchmark):
            print(f"running the {stage.__name__.replace('_', ' ')}", file=sys.stderr)
            results += stage()
    else:
        results.append(Result("all others", "not run: there is no usable GPU"))
    report = session.report(results)
    (output / "report.md").write_text(report)
    print(report)
    print(f"wrote {output / 'report.md'}", file=sys.stderr)
    return 0 if all(result.passed for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
