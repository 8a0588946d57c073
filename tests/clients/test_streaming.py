import queue
import time

import numpy as np
import pytest
from serving import PATIENCE_SECONDS, Server, make_inputs, wait_until
from support import (
    assert_right,
    assert_serves,
    occupied,
    open_channel,
    raw_output,
    raw_request,
    refused,
    wait_for_queue,
)
from tritonclient.grpc import service_pb2_grpc


@pytest.fixture(scope="module")
def server(exact, slow):
    with Server(exact.folder, slow.folder, "--max-batch-tokens", 64) as running:
        yield running


@pytest.fixture
def stream_infer(server):
    with open_channel(server) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer


def test_replies_keep_their_order_and_an_error_fails_one_request(server, exact, slow):
    replies = queue.Queue()
    server.client.start_stream(lambda result, error: replies.put(result or error))
    sent = []
    for index in range(200):
        model = slow if index % 50 == 0 else exact
        x = model.random_input(1 + index % 3, seed=index) * (np.nan if index == 70 else 1)
        sent.append((model, x))
        inputs = make_inputs({"hidden_states": x})
        server.client.async_stream_infer(model.folder.name, inputs, request_id=str(index))
    server.client.stop_stream()

    for index, (model, x) in enumerate(sent):
        reply = replies.get(timeout=PATIENCE_SECONDS)
        if index == 70:
            assert "[request id: 70] INVALID_ARGUMENT" in str(reply)
            continue
        assert reply.get_response().id == str(index)
        assert reply.get_response().parameters["triton_final_response"].bool_param
        assert_right(reply.as_numpy("output"), model, x)


def test_a_header_makes_an_error_end_the_stream(stream_infer, exact):
    x = exact.random_input(1)
    requests = [raw_request(name, x) for name in ("exact", "other", "exact")]
    replies = stream_infer(iter(requests), metadata=[("triton_grpc_error", "true")])
    assert_right(raw_output(next(replies).infer_response), exact, x)
    with refused("NOT_FOUND", "'other'"):
        next(replies)


def test_a_stream_is_read_only_as_fast_as_it_is_answered(server, stream_infer, slow):
    request = raw_request("slow", slow.random_input(1))
    with occupied(server, slow):
        replies = stream_infer(iter([request] * 100))
        wait_for_queue(server, "slow", 64)
        time.sleep(0.2)
        assert server.metric("fp8serve_queued_requests", model="slow") == 64
    assert [reply.error_message for reply in replies] == [""] * 100


@pytest.mark.parametrize(
    "limit", [("--max-queue-tokens", 64), ("--max-queue-bytes", 4096), ("--max-queue-requests", 3)]
)
def test_one_stream_does_not_overflow_the_queue(slow, limit):
    x = slow.random_input(16)
    with Server(slow.folder, *limit) as server, open_channel(server) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        replies = list(stub.ModelStreamInfer(iter([raw_request("slow", x)] * 20)))
    assert [reply.error_message for reply in replies] == [""] * 20
    assert_right(raw_output(replies[-1].infer_response), slow, x)


def test_a_client_that_does_not_read_is_held_back(server, stream_infer, exact):
    def answered():
        return server.metric("fp8serve_requests_total", model="exact")

    def has_stalled():
        count = answered()
        time.sleep(0.3)
        return before + 64 <= count == answered()

    before = answered()
    replies = stream_infer(iter([raw_request("exact", exact.random_input(1024))] * 10_000))
    wait_until(has_stalled, "the stream to stall")
    assert answered() - before < 1000
    assert_serves(server, exact)
    replies.cancel()
