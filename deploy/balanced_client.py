"""A client for many replicas that loses no request when one of them stops or dies."""

import json
import random
import time
from typing import Any

import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

SERVICE_CONFIG = {
    "loadBalancingConfig": [{"round_robin": {}}],
    # A replica reports that it is not ready from the moment of SIGTERM.
    "healthCheckConfig": {"serviceName": ""},
}
CHANNEL_OPTIONS = [
    ("grpc.service_config", json.dumps(SERVICE_CONFIG)),
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # A machine that vanishes closes no connection; only a ping finds that out.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 5_000),
    ("grpc.http2.ping_timeout_ms", 5_000),
    ("grpc.http2.max_pings_without_data", 0),
]
# gRPC cancels a call that crosses a stopping server's GOAWAY.
RETRIED_STATUSES = {"StatusCode.UNAVAILABLE", "StatusCode.CANCELLED"}
PAUSES_SECONDS = [0.05, 0.1, 0.2, 0.4, 0.8, 1.6]


def connect(target: str) -> triton.InferenceServerClient:
    """`target` is such as dns:///fp8serve:8001, or ipv4:10.0.0.1:8001,10.0.0.2:8001."""
    return triton.InferenceServerClient(target, channel_args=CHANNEL_OPTIONS)


def infer(client: triton.InferenceServerClient, *args: Any, **options: Any) -> triton.InferResult:
    """`client.infer`, tried again after UNAVAILABLE or CANCELLED.

    gRPC's own retryPolicy is not enough: it gives up on a request that is larger than its retry
    buffer, and on one whose reply had begun.
    """
    for pause in PAUSES_SECONDS:
        try:
            return client.infer(*args, **options)
        except InferenceServerException as error:
            if error.status() not in RETRIED_STATUSES:
                raise
        time.sleep(pause * random.uniform(0.5, 1.5))
    return client.infer(*args, **options)
