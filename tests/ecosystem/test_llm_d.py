"""The manifests of examples/llm-d follow their published schemas, and agree with each other."""

import os
from pathlib import Path

import jsonschema
import pytest
import yaml

kubernetes = pytest.importorskip("kubernetes_validate")

pytestmark = pytest.mark.long

FOLDER = Path(__file__).parents[2] / "examples" / "llm-d"


def objects():
    found = [x for file in FOLDER.glob("*.yaml") for x in yaml.safe_load_all(file.read_text())]
    assert sorted(x["kind"] for x in found) == ["Deployment", "InferencePool"]
    return {x["kind"]: x for x in found}


@pytest.mark.parametrize("version", ["1.32", "1.37"])
def test_the_deployment_follows_kubernetes_schema(version):
    deployment = objects()["Deployment"]
    assert kubernetes.validate(deployment, version, strict=True) == version
    deployment["spec"]["template"]["spec"]["containers"][0]["livenesProbe"] = {}
    with pytest.raises(kubernetes.ValidationError):
        kubernetes.validate(deployment, version, strict=True)


def forbid_unknown_fields(schema):
    """As kubectl does, though a CRD does not say so."""
    if "properties" in schema:
        schema["additionalProperties"] = False
        for part in schema["properties"].values():
            forbid_unknown_fields(part)
    if "items" in schema:
        forbid_unknown_fields(schema["items"])


def test_the_pool_follows_its_definition():
    if not (crds := os.environ.get("INFERENCE_CRDS")):
        pytest.skip("set INFERENCE_CRDS to config/crd/bases of gateway-api-inference-extension")
    pool = objects()["InferencePool"]
    group, version = pool["apiVersion"].split("/")
    definition = yaml.safe_load((Path(crds) / f"{group}_inferencepools.yaml").read_text())
    (served,) = (x for x in definition["spec"]["versions"] if x["name"] == version and x["served"])
    forbid_unknown_fields(schema := served["schema"]["openAPIV3Schema"])
    jsonschema.validate(pool, schema)
    pool["spec"]["endpointPickerRef"]["prot"] = {}
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(pool, schema)


def test_the_pool_reaches_the_server():
    pod, pool = objects()["Deployment"]["spec"]["template"], objects()["InferencePool"]["spec"]
    (container,), (port,) = pod["spec"]["containers"], pool["targetPorts"]
    assert pool["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert {"--host=0.0.0.0", f"--port={port['number']}"} <= set(container["args"])
    assert port["number"] in [x["containerPort"] for x in container["ports"]]
    assert "port" in pool["endpointPickerRef"]  # a rule of the definition, beyond its schema
