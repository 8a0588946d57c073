"""The real binary on the emulated GPU, driven by the unmodified tritonclient."""

import numpy as np
import pytest
from mlp_models import COMPUTE_DTYPES, FLOAT_BOUNDS, relative_error, write_mlp_model
from serving import Server, run_cli
from tritonclient.utils import InferenceServerException

# The emulator runs every GEMM that is timed at load, so the steps are kept small.
SMALL_STEPS = ("--max-batch-tokens", 32)


def output_of(server, x, **options):
    return server.infer("tiny", {"hidden_states": x}, **options).as_numpy("output")


@pytest.fixture
def model(tmp_path):
    return write_mlp_model(tmp_path / "tiny")


def faulty_server(model, fault_file):
    """The emulator has the fault whose name is in the file, while there is one."""
    environment = {"FP8SERVE_EMULATOR_FAULT_FILE": str(fault_file)}
    return Server(model.folder, "--device", "cuda:0", *SMALL_STEPS, env=environment)


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_dtype_meets_the_fp8_bound(model, architecture):
    environment = {"FP8SERVE_EMULATOR_ARCH": str(architecture)}
    with Server(model.folder, "--device", "cuda:0", *SMALL_STEPS, env=environment) as server:
        assert f"sm_{architecture}" in server.events("using a GPU")[0]["description"]
        for name, dtype in COMPUTE_DTYPES.items():
            # The second is longer than a step.
            for x in (model.random_input(17, dtype=dtype), model.random_input(3, 20, dtype=dtype)):
                output = output_of(server, x)
                assert output.dtype == dtype
                expected = model.expected(x)
                simulated = relative_error(model.block(x, fp8=True), expected)
                error = relative_error(output, expected)
                assert 0.5 * simulated < error <= 1.15 * simulated + FLOAT_BOUNDS[name]


def test_two_gpus_each_serve_a_replica(model):
    x = model.random_input(5)
    amax = np.abs(model.normalized(x)).max()
    with Server(model.folder, "--device", "cuda", *SMALL_STEPS) as server:
        outputs = [output_of(server, x) for _ in range(2)]
        np.testing.assert_array_equal(*outputs)
        for device in ("cuda:0", "cuda:1"):
            labels = {"tensor": "layers.0.fc1_input", "device": device}
            assert server.metric("fp8serve_amax", **labels) == pytest.approx(amax, rel=1e-5)


def test_running_out_of_memory_fails_one_request(tmp_path):
    # Wider than the matrices that the check at load times.
    stack = write_mlp_model(tmp_path / "tiny", 32, 640, num_layers=2, linear_dtype="keep")
    x = stack.random_input(3)
    fault_file = tmp_path / "fault"
    # A GEMM with no residual was not timed at load, and timing it takes memory.
    one_block = {"parameters": {"layers": 1, "block": "mlp"}}
    with faulty_server(stack, fault_file) as server:
        fault_file.write_text("out_of_memory")
        with pytest.raises(InferenceServerException, match=r"RESOURCE_EXHAUSTED.*cuda:0"):
            output_of(server, x, **one_block)
        assert server.http_get("/livez")[0] == 200
        for _ in range(2):
            assert relative_error(output_of(server, x), stack.expected(x)) < FLOAT_BOUNDS["FP32"]
        fault_file.unlink()
        output = output_of(server, x, **one_block)
        assert relative_error(output, stack.block(x, 1)) < FLOAT_BOUNDS["FP32"]


def test_after_a_fatal_error_the_server_is_not_live(model, tmp_path):
    x = model.random_input(3)
    fault_file = tmp_path / "fault"
    with faulty_server(model, fault_file) as server:
        output_of(server, x)
        assert server.http_get("/livez")[0] == 200
        fault_file.write_text("fatal")
        with pytest.raises(InferenceServerException, match=r"INTERNAL.*cuda:0"):
            output_of(server, x)
        fault_file.unlink()
        assert server.http_get("/livez")[0] == 503
        assert server.http_get("/readyz")[0] == 503
        assert not server.client.is_server_live()
        with pytest.raises(InferenceServerException):
            output_of(server, x)


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ({"FP8SERVE_EMULATOR_FAULT": "wrong_gemm"}, "failed the check against the CPU"),
        ({"FP8SERVE_EMULATOR_FAULT": "out_of_memory"}, "out of memory"),
        ({"FP8SERVE_EMULATOR_DEVICES": "0"}, "no GPU"),
    ],
)
def test_an_unusable_gpu_is_refused_by_cuda_and_passed_over_by_auto(model, setting, reason):
    ports = ("--grpc-port", 0, "--metrics-port", 0)
    refusal = run_cli(
        "serve", model.folder, "--device", "cuda", *ports, *SMALL_STEPS, env=setting, expect=1
    )
    assert reason in refusal.stderr
    with Server(model.folder, "--device", "auto", *SMALL_STEPS, env=setting) as server:
        assert reason in "".join(server.log)
        output_of(server, model.random_input(3))
        assert server.samples("fp8serve_amax", device="cpu")
