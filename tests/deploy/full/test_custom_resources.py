"""Custom resources against Python models that were generated from their definitions."""

import ast
import json
import re
import sys

import pytest
import yaml
from deployment_files import DEPLOY, read_yaml, run

PLAIN_TYPES = {"str": str, "bool": bool, "int": int}
KEEP_KNOWN_FIELDS = """
import json, sys
from cloudcoil.models.prometheus_operator import v1
for resource in json.load(sys.stdin):
    parsed = getattr(v1, resource["kind"]).model_validate(resource)
    print(parsed.model_dump_json(by_alias=True, exclude_unset=True))
"""


def install(folder, *arguments):
    run(sys.executable, "-m", "pip", "install", "--no-compile", "--target", folder, *arguments)


@pytest.fixture(scope="module")
def kserve_models(scratch):
    """Read, not imported: the SDK's own dependencies clash with the tests'."""
    install(scratch, "--no-deps", "kserve==0.21.0")
    models = {}
    for path in (scratch / "kserve/models").glob("v1*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef):
                types, keys = (
                    ast.literal_eval(item.value)
                    for item in node.body
                    if isinstance(item, ast.Assign)
                )
                models[node.name] = {keys[field]: types[field] for field in types}
    return models


def check(value, kind, models):
    """Kubernetes' own types are not among the models; test_manifests.py checks the container."""
    if element := re.fullmatch(r"list\[(.*)\]", kind):
        assert isinstance(value, list)
        for item in value:
            check(item, element[1], models)
    elif kind in models:
        assert value.keys() <= models[kind].keys()
        for key, item in value.items():
            check(item, models[kind][key], models)
    else:
        assert isinstance(value, PLAIN_TYPES.get(kind, dict))


@pytest.mark.parametrize("name", ["serving-runtime", "inference-service"])
def test_kserve_resources(kserve_models, name):
    resource = read_yaml(f"kubernetes/kserve/{name}.yaml")
    kind = resource["apiVersion"].split("/")[1].capitalize() + resource["kind"]
    check(resource, kind, kserve_models)
    resource["spec"]["misspelt"] = 1
    with pytest.raises(AssertionError):
        check(resource, kind, kserve_models)


def test_prometheus_operator_resources(scratch):
    # Kept out of this environment, where cloudcoil's pytest plugin would load in every suite.
    install(
        scratch / "models", "cloudcoil==0.6.0", "cloudcoil-models-prometheus-operator==0.80.1.0"
    )
    rule = yaml.safe_load(run(DEPLOY / "kubernetes/monitoring/prometheus-rule"))
    monitor = read_yaml("kubernetes/monitoring/pod-monitor.yaml")
    misspelt = monitor | {"spec": monitor["spec"] | {"misspelt": 1}}
    resources = json.dumps([rule, monitor, misspelt])
    kept = run(sys.executable, "-c", KEEP_KNOWN_FIELDS, input=resources, cwd=scratch / "models")
    assert list(map(json.loads, kept.splitlines())) == [rule, monitor, monitor]
