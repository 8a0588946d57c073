import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from mlp_models import relative_error, write_mlp_model
from serving import Server, run_cli, wait_until
from support import (
    MIB,
    Pending,
    assert_right,
    assert_serves,
    measures_memory,
    occupied,
    refused,
    traffic,
    wait_for_queue,
    write_exact_model,
)


def managed(repository, *flags):
    return Server("--model-repository", repository, "--model-control-mode", "explicit", *flags)


def states(server):
    return {each.name: each.state for each in server.client.get_model_repository_index().models}


def test_changes_need_the_explicit_mode(tmp_path):
    write_exact_model(tmp_path / "a")
    with Server("--model-repository", tmp_path) as server:
        for change in (server.client.load_model, server.client.unload_model):
            with refused("FAILED_PRECONDITION", "--model-control-mode"):
                change("a")
        assert states(server) == {"a": "READY"}


def test_load_reload_and_unload(tmp_path):
    write_exact_model(tmp_path / "a")
    with managed(tmp_path) as server:
        added = write_exact_model(tmp_path / "b", seed=1)
        assert states(server) == {"a": "READY", "b": "UNAVAILABLE"}
        server.client.load_model("b")
        assert_serves(server, added)

        replaced = write_exact_model(tmp_path / "b", 16, seed=2)
        with refused("INVALID_ARGUMENT", "'config'"):
            server.client.load_model("b", config="{}")
        server.client.load_model("b")
        assert_serves(server, replaced)
        assert server.metric("fp8serve_requests_total", model="b") == 2

        server.client.unload_model("b")
        assert states(server) == {"a": "READY", "b": "UNAVAILABLE"}
        assert server.client.is_server_ready() and not server.client.is_model_ready("b")
        assert not server.samples("fp8serve_weight_bytes", model="b")
        with refused("NOT_FOUND"):
            assert_serves(server, replaced)


def test_an_unload_warns_that_frozen_scales_are_lost(tmp_path):
    model = write_mlp_model(tmp_path / "a")
    with managed(tmp_path) as server:
        server.infer("a", {"hidden_states": model.random_input(1)})
        run_cli("scales", "a", "freeze", "--server", server.address)
        server.client.unload_model("a")
    assert "drops the frozen scales" in "".join(server.log)


def overwrite(path):
    with path.open("r+b") as file:
        file.write(b"\x7f" * path.stat().st_size)


@pytest.mark.parametrize("linear_dtype", ["keep", "fp8_e4m3"])
@pytest.mark.parametrize(
    "damage",
    [overwrite, lambda path: os.truncate(path, 100), lambda path: shutil.rmtree(path.parent)],
    ids=["overwritten", "truncated", "deleted"],
)
def test_damaged_files_change_no_answer_even_after_a_failed_reload(tmp_path, damage, linear_dtype):
    model = write_mlp_model(
        tmp_path / "a", 256, 512, linear_dtype=linear_dtype, scaling={"recipe": "none"}
    )
    inputs = [model.random_input(3, dtype=dtype) for dtype in (np.float32, np.float16)]
    with Server(model.folder) as untouched:
        expected = [Pending(untouched, "a", x).output() for x in inputs]
    with managed(tmp_path) as server:
        damage(model.folder / "model.safetensors")
        with pytest.raises(Exception, match=r"model\.safetensors|no model 'a'"):
            server.client.load_model("a")
        assert states(server) == {"a": "READY"}
        for x, before in zip(inputs, expected, strict=True):
            np.testing.assert_array_equal(Pending(server, "a", x).output(), before)


def test_a_name_stays_inside_the_repository(tmp_path):
    outside = write_exact_model(tmp_path / "outside")
    write_exact_model(tmp_path / "repository" / "a")
    with managed(tmp_path / "repository") as server:
        for name in ("../outside", str(outside.folder), "a/../../outside", "..", ".", "a\0", ""):
            with refused("INVALID_ARGUMENT", "name"):
                server.client.load_model(name)
        with refused("NOT_FOUND"):
            server.client.load_model("outside")
        assert states(server) == {"a": "READY"}


def test_requests_in_flight_finish_on_the_old_model(tmp_path):
    old = write_exact_model(tmp_path / "a", 8, 8192, 32)
    x = old.random_input(2)
    with managed(tmp_path, "--max-batch-tokens", 32) as server, ThreadPoolExecutor() as pool:
        with occupied(server, old):
            waiting = Pending(server, "a", x)
            wait_for_queue(server, "a", 1)
            new = write_exact_model(tmp_path / "a", 16, seed=1)
            reload = pool.submit(server.client.load_model, "a")
            wait_until(lambda: server.client.get_model_metadata("a").inputs[0].shape[1] == 16, "it")
            assert_serves(server, new)
        assert_right(waiting.output(), old, x)
        reload.result()


def test_200_cycles_under_traffic_give_right_answers_or_not_found(tmp_path):
    versions = [write_exact_model(tmp_path / f".{seed}", seed=seed) for seed in range(2)]
    steady = write_exact_model(tmp_path / "steady", seed=2)
    link = tmp_path / "a"
    link.symlink_to(".0")

    def attempt(seed):
        x = steady.random_input(1 + seed % 3 * 400, seed=seed)
        output = server.infer("a", {"hidden_states": x}).as_numpy("output")
        assert min(relative_error(output, each.expected(x)) for each in versions) < 1e-5

    with managed(tmp_path) as server:
        with (
            traffic(attempt) as changing,
            traffic(lambda seed: assert_serves(server, steady, seed=seed), 1) as unchanged,
        ):
            for cycle in range(200):
                server.client.unload_model("a")
                server.client.load_model("a")
                link.unlink()
                link.symlink_to(f".{cycle % 2}")
                server.client.load_model("a")
                assert_serves(server, replace(versions[cycle % 2], folder=link))
        assert set(changing) == {"OK", "NOT_FOUND"}
        assert set(unchanged) == {"OK"}


@measures_memory
def test_memory_is_flat_over_100_cycles_and_an_unload_returns_it(tmp_path):
    model = write_exact_model(tmp_path / "a", 512, 2048)
    x = model.random_input(16)
    with managed(tmp_path) as server:
        loaded, unloaded = [], []
        for _ in range(105):
            server.infer("a", {"hidden_states": x})
            loaded.append(server.memory_bytes())
            server.client.unload_model("a")
            unloaded.append(server.memory_bytes())
            server.client.load_model("a")
        assert unloaded[-1] - unloaded[4] < 2 * MIB
        assert loaded[-1] - unloaded[-1] > 0.9 * 8 * MIB
