import os
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton
from serving import Server, make_inputs, wait_until
from support import (
    Pending,
    assert_right,
    assert_serves,
    outcome_of,
    refused,
    traffic,
    wait_for_queue,
)
from tritonclient.utils import shared_memory

KEY = f"/fp8serve-test-{os.getpid()}"
OBJECT_BYTES = 8192
TENSOR_BYTES = 4 * 32 * 4


@pytest.fixture(scope="module")
def server(exact):
    with Server(exact.folder, "--allow-client-shm") as running:
        yield running


@pytest.fixture
def memory(server):
    """Its second half is the region "r"."""
    handle = shared_memory.create_shared_memory_region("r", KEY, OBJECT_BYTES)
    server.client.register_system_shared_memory("r", KEY, 4096, offset=4096)
    yield handle
    server.client.unregister_system_shared_memory()
    shared_memory.destroy_shared_memory_region(handle)


def infer_in_place(server, source=("r", TENSOR_BYTES, 0), target=("r", TENSOR_BYTES, 1024)):
    """Each place is a region, a size and an offset."""
    tensor = triton.InferInput("hidden_states", [4, 32], "FP32").set_shared_memory(*source)
    output = triton.InferRequestedOutput("output")
    output.set_shared_memory(*target)
    return server.client.infer("exact", [tensor], outputs=[output])


def test_it_is_off_by_default(exact):
    with Server(exact.folder) as server:
        with refused("UNIMPLEMENTED", "--allow-client-shm"):
            server.client.register_system_shared_memory("r", KEY, 1)
        with refused("UNIMPLEMENTED", "--allow-client-shm"):
            infer_in_place(server)


def test_inputs_and_outputs_mix_regions_and_messages(server, exact, memory):
    x = exact.random_input(4)
    shared_memory.set_shared_memory_region(memory, [x], offset=4096 + 3)
    tensor = triton.InferInput("hidden_states", x.shape, "FP32")
    tensor.set_shared_memory("r", x.nbytes, 3)
    mask = triton.InferInput("attention_mask", [4], "BOOL").set_data_from_numpy(np.ones(4, bool))
    outputs = [triton.InferRequestedOutput(name) for name in ("output", "layernorm_output")]
    outputs[0].set_shared_memory("r", 2048, 2048)
    result = server.client.infer("exact", [tensor, mask], outputs=outputs)

    whole = shared_memory.get_contents_as_numpy(memory, np.float32, [64, 32]).copy()
    assert_right(whole[48:52], exact, x)
    assert not whole[:32].any() and not whole[52:].any()
    assert result.get_response().raw_output_contents[0] == b""
    np.testing.assert_allclose(result.as_numpy("layernorm_output"), exact.normalized(x), atol=1e-5)


def test_outputs_may_not_overlap(server, exact, memory):
    def infer(*second_place):
        outputs = [triton.InferRequestedOutput(name) for name in ("output", "layernorm_output")]
        outputs[0].set_shared_memory("r", 2048, 1024)
        outputs[1].set_shared_memory(*second_place)
        server.client.infer("exact", make_inputs({"hidden_states": x}), outputs=outputs)

    x = exact.random_input(4)
    server.client.register_system_shared_memory("whole", KEY[1:], OBJECT_BYTES)
    for region, offset in [("r", 1024), ("r", 513), ("r", 1535), ("whole", 4096 + 1024)]:
        with refused("INVALID_ARGUMENT", "layernorm_output would overwrite"):
            infer(region, TENSOR_BYTES, offset)
    for region, offset in [("r", 512), ("r", 1536), ("whole", 1024)]:
        infer(region, TENSOR_BYTES, offset)
        whole = shared_memory.get_contents_as_numpy(memory, np.float32, [64, 32]).copy()
        assert_right(whole[40:44], exact, x)


def test_registration(server, memory):
    client = server.client
    region = client.get_system_shared_memory_status().regions["r"]
    assert (region.key, region.offset, region.byte_size) == (KEY, 4096, 4096)
    for code, arguments in [
        ("ALREADY_EXISTS", ("r", KEY, 1)),
        ("NOT_FOUND", ("s", KEY + "-absent", 1)),
        ("INVALID_ARGUMENT", ("s", "/../shm" + KEY, 1)),
        ("INVALID_ARGUMENT", ("s", KEY, OBJECT_BYTES + 1)),
        ("INVALID_ARGUMENT", ("s", KEY, 2, 2**64 - 1)),
    ]:
        with refused(code):
            client.register_system_shared_memory(*arguments)
    client.unregister_system_shared_memory("r")
    with refused("NOT_FOUND", "'r'"):
        infer_in_place(server)


@pytest.mark.parametrize("side", ["source", "target"])
@pytest.mark.parametrize(
    ("size", "offset"),
    [(TENSOR_BYTES, 4096 - 511), (4097, 0), (2**63 - 1, 2**63 - 1), (512, -1), (511, 0)],
)
def test_every_range_is_checked(server, memory, side, size, offset):
    with refused("INVALID_ARGUMENT"):
        infer_in_place(server, **{side: ("r", size, offset)})


def test_a_region_that_its_owner_shrinks_gives_errors(server, exact, memory):
    path = Path("/dev/shm" + KEY)
    for size in (4096 + 1024, 0):
        os.truncate(path, size)
        with refused("INVALID_ARGUMENT", "too few"):
            infer_in_place(server)
        assert path.stat().st_size == size
    with traffic(lambda _: infer_in_place(server)) as outcomes:
        for _ in range(200):
            os.truncate(path, 0)
            os.truncate(path, OBJECT_BYTES)
            assert outcome_of(lambda: infer_in_place(server)) == "OK"
    assert set(outcomes) <= {"OK", "INVALID_ARGUMENT"}
    assert_serves(server, exact)


@pytest.mark.parametrize("ending", ["unregister", "cancel"])
def test_nothing_is_written_once_the_client_has_let_go(slow, ending):
    x = slow.random_input(1024)  # one step, which nothing interrupts
    memory = shared_memory.create_shared_memory_region("late", KEY + "-late", x.nbytes)
    output = triton.InferRequestedOutput("output")
    output.set_shared_memory("late", x.nbytes)
    with Server(slow.folder, "--allow-client-shm", "--threads", 1) as server:
        try:
            server.client.register_system_shared_memory("late", KEY + "-late", x.nbytes)
            call = Pending(server, "slow", x, outputs=[output])
            wait_until(lambda: server.metric("fp8serve_queued_bytes") > 0, "the request")
            wait_for_queue(server, "slow", 0)
            if ending == "cancel":
                call.cancel()
            else:
                server.client.unregister_system_shared_memory("late")
                with refused("NOT_FOUND", "'late'"):
                    call.output()
            wait_until(lambda: server.metric("fp8serve_requests_total") == 1, "its end")
            assert not shared_memory.get_contents_as_numpy(memory, np.float32, x.shape).copy().any()
        finally:
            shared_memory.destroy_shared_memory_region(memory)
