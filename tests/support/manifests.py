"""Reads the KubeRay manifests. Run with the path of KubeRay's RayCluster CRD, it validates them."""

import sys
from pathlib import Path

import jsonschema
from ruamel.yaml import YAML

PATH = Path(__file__).parents[2] / "deploy/kuberay.yaml"


def by_kind():
    return {each["kind"]: each for each in YAML(typ="safe").load_all(PATH)}


def ray_groups():
    cluster = by_kind()["RayCluster"]["spec"]
    return [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]


def _closed(schema):
    """Refuse unknown fields, which Kubernetes would drop."""
    if isinstance(schema, dict):
        for inner in schema.values():
            _closed(inner)
        if schema.get("type") == "object" and "properties" in schema:
            schema.setdefault("additionalProperties", False)
    return schema


if __name__ == "__main__":
    versions = YAML(typ="safe").load(Path(sys.argv[1]))["spec"]["versions"]
    (schema,) = (each["schema"]["openAPIV3Schema"] for each in versions if each["name"] == "v1")
    jsonschema.validate(by_kind()["RayCluster"], _closed(schema), jsonschema.Draft4Validator)
    print("The RayCluster is valid.")
