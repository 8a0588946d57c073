"""The README's two commands, on a Debian that has no compiler, no Python and no CUDA toolkit."""

import os
import shutil
import ssl
from pathlib import Path

import pytest
from deployment_files import run
from roots import bootstrap_debian, clone, entering


@pytest.fixture(scope="module")
def in_checkout(scratch):
    root = scratch / "root"
    bootstrap_debian(root)
    clone(root / "fp8serve")
    environment = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}

    # It reaches its packages as this machine does.
    shutil.copy("/etc/hosts", root / "etc")
    for name, value in os.environ.items():
        if name.lower().endswith("_proxy") or name == "PIP_INDEX_URL":
            environment[name] = value
    authorities = os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile
    if authorities and Path(authorities).exists():
        shutil.copy(authorities, root / "etc/pip-authorities.pem")
        environment["PIP_CERT"] = "/etc/pip-authorities.pem"

    assert not any((root / "usr/bin" / name).exists() for name in ("cc", "python3", "nvcc"))
    return lambda *command: run(*entering(root, folder="/fp8serve"), *command, env=environment)


def test_scripts_run(in_checkout):
    assert "fp16" in in_checkout("scripts/run").lower()


def test_scripts_test(in_checkout):
    output = in_checkout("scripts/test")
    print(output)
    assert "100% tests passed" in output
