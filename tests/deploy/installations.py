"""What must hold of fp8serve once it is installed, however it got there."""

import os
import subprocess
import sys

from deployment_files import run
from serving import ROOT


def assert_works(prefix, has_cuda):
    binary = prefix / "bin/fp8serve"
    clean = {"PATH": os.defpath}
    assert "fp16" in run(binary, "demo", cwd="/", env=clean).lower()

    on_gpu = subprocess.run(
        [binary, "demo", "--device", "cuda"], cwd="/", env=clean, capture_output=True, text=True
    )
    if has_cuda:
        assert_reached_cuda(on_gpu)
    else:
        assert "libfp8serve_cuda.so is not in" in on_gpu.stderr

    model = prefix.parent / "imported"
    state_dict = ROOT / "tests/scaling/fixtures/te/current.pt"
    importer = [sys.executable, prefix / "bin/fp8serve-import-te"]
    run(*importer, state_dict, model, "--activation=swiglu", cwd="/", env=clean)
    assert "fp8_e4m3" in run(binary, "inspect", model)

    protos = [f"proto/{path.name}" for path in (ROOT / "proto").glob("*.proto")]
    run("protoc", "--descriptor_set_out", os.devnull, *protos, cwd=prefix / "share/fp8serve")


def assert_reached_cuda(result):
    """With no GPU, the error is the CUDA runtime's own, which only a loaded library can give."""
    assert result.returncode == 0 or "CUDA driver" in result.stderr, result.stderr
