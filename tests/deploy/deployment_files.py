"""What the tests of deploy/ share."""

import shutil
import subprocess

import pytest
import yaml
from serving import ROOT

DEPLOY = ROOT / "deploy"


def read_yaml(path):
    return yaml.safe_load((DEPLOY / path).read_text())


def run(*command, **options):
    """Returns the output of a command that must succeed."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command}:\n{result.stdout[-6000:]}\n{result.stderr[-6000:]}"
    return result.stdout


def tool(name, path=None):
    return shutil.which(name, path=path) or pytest.skip(f"{name} is not installed")


def pod_spec():
    return read_yaml("kubernetes/deployment.yaml")["spec"]["template"]["spec"]


def localised(arguments, folder):
    """A container's arguments for the CPU of this machine, with `folder` as its root."""
    changes = {"=/": f"={folder}/", "--device=cuda": "--device=cpu", "{{.Name}}": "small"}
    result = []
    for argument in arguments:
        for old, new in changes.items():
            argument = argument.replace(old, new)
        result.append(f"{folder}{argument}" if argument.startswith("/") else argument)
    return result
