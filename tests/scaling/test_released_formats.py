"""Files that released versions wrote. Every later version must open them; never regenerate one."""

import shutil

import numpy as np
import pytest
from mlp_models import relative_error
from safetensors.numpy import load_file
from scaling_helpers import FIXTURES, calibrate, scales
from serving import Server

RELEASES = sorted(FIXTURES.glob("release_*/*"))


def answer(server, sample):
    reply = server.infer("m", sample, parameters={"dtype": "fp32"})
    return reply.as_numpy(reply.get_response().outputs[0].name)


def test_there_are_fixtures():
    assert {folder.name for folder in RELEASES} >= {"llama", "layernorm_mlp"}


@pytest.mark.parametrize("folder", RELEASES, ids=str)
def test_a_state_file_opens_whole(folder, tmp_path):
    shutil.copy(folder / "m.scales", tmp_path)
    lines = [line.split() for line in (folder / "m.scales").read_text().splitlines()]
    stored = {words[1]: list(map(float, words[2:])) for words in lines if words[0] == "slot"}
    with Server(f"m={folder / 'model'}", "--state-dir", tmp_path) as server:
        state = scales(server)
    assert state["frozen"]
    assert {
        slot["name"]: [slot["scale"], *slot["amax_history"]] for slot in state["slots"]
    } == stored
    calibrate(folder / "model", tmp_path / "out", "--scales-from", folder / "m.scales")


@pytest.mark.parametrize("folder", RELEASES, ids=str)
def test_a_calibrated_checkpoint_has_the_error_in_its_report(folder):
    sample = load_file(folder / "sample.safetensors")
    page = (folder / "calibrated" / "calibration-report.html").read_text()
    reported = float(page.split("this checkpoint</td><td>")[1].split("<")[0])
    with Server(f"m={folder / 'model'}", "--linear-dtype=keep") as server:
        exact = answer(server, sample).astype(np.float64)
    with Server(f"m={folder / 'calibrated'}") as server:
        assert relative_error(answer(server, sample), exact) == pytest.approx(reported, rel=0.1)
        assert scales(server)["recipe"] == "static"
