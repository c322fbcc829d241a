"""The RLJob CRD, from the schemas of the spec and the status."""

import copy
from typing import Any

from pydantic import BaseModel

from kuberl.spec import continuation, document
from kuberl.spec.job import JobSpec, Metadata
from kuberl.spec.section import Section
from kuberl_operator.status import Status

Schema = dict[str, Any]

_KEPT = ("type", "enum", "format", "pattern", "minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems")
_FIXED = {"rule": "self == oldSelf", "message": "cannot change once the job exists"}
# Lists in which the API server itself refuses a duplicate.
_LIST_KEYS = {"tasks": "name", "mounts": "path", "conditions": "type"}
_COLUMNS = {
    "Phase": ("string", ".status.phase"),
    "Step": ("integer", ".status.step"),
    "Reward": ("number", ".status.reward"),
    "Rollouts": ("integer", ".status.rollouts"),
    "Restarts": ("integer", ".status.restarts"),
    "Age": ("date", ".metadata.creationTimestamp"),
}


def text() -> str:
    columns: list[Schema] = [{"name": name, "type": kind, "jsonPath": path} for name, (kind, path) in _COLUMNS.items()]
    name = Metadata.model_json_schema()["properties"]["name"]
    root = {
        "type": "object",
        "description": "A reinforcement-learning run of a language model.",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object", "properties": {"name": {key: name[key] for key in _KEPT if key in name}}},
            "spec": {"description": "What to train, and on what.", **_spec()},
            "status": {"description": "How the job stands.", **_structural(Status, defaults=False)},
        },
    }
    scale = {
        "specReplicasPath": ".spec.rollout.replicas",
        "statusReplicasPath": ".status.rollouts",
        "labelSelectorPath": ".status.selector",
    }
    version = {
        "name": "v1alpha1",
        "served": True,
        "storage": True,
        "subresources": {"status": {}, "scale": scale},
        "additionalPrinterColumns": [
            *columns,
            {"name": "Message", "type": "string", "jsonPath": ".status.message", "priority": 1},
        ],
        "schema": {"openAPIV3Schema": root},
    }
    crd = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "rljobs.kuberl.dev", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": "kuberl.dev",
            "scope": "Namespaced",
            "names": {"kind": "RLJob", "plural": "rljobs", "singular": "rljob"},
            "versions": [version],
        },
    }
    return "# Written by `make generate`.\n" + document.dump(crd)


def _spec() -> Schema:
    spec = _structural(JobSpec, defaults=True)
    sections = spec["properties"]
    training = spec["properties"]["training"]["properties"]
    fixed = [sections[name] for name in (*continuation.FIXED_SECTIONS, "storage") if name != "training"]
    for schema in fixed + [field for name, field in training.items() if name not in continuation.FREE_IN_TRAINING]:
        # Such a rule is skipped where the field is absent on either side.
        assert "default" in schema or schema in (sections["model"], sections["tasks"])
        schema.setdefault("x-kubernetes-validations", []).append(dict(_FIXED))
    return spec


def _structural(model: type[BaseModel], *, defaults: bool) -> Schema:
    """Kubernetes takes a subset of JSON Schema, with no references and no null."""
    whole = model.model_json_schema()

    def convert(schema: Schema, key: str = "") -> Schema:
        kind = next((option for option in schema.get("anyOf", []) if option.get("type") != "null"), schema)
        kind = whole["$defs"][kind["$ref"].rpartition("/")[2]] if "$ref" in kind else kind
        result: Schema = {"description": " ".join(schema["description"].split())} if key else {}
        if sum(option.get("type") != "null" for option in schema.get("anyOf", [])) > 1:
            # A field has one type there. The operator checks one that has several.
            return result | {"x-kubernetes-preserve-unknown-fields": True}
        result |= {name: kind[name] for name in _KEPT if name in kind} | (
            {"enum": [kind["const"]]} if "const" in kind else {}
        )
        for bound in ("Minimum", "Maximum"):
            if f"exclusive{bound}" in kind:
                result |= {bound.lower(): kind[f"exclusive{bound}"], f"exclusive{bound}": True}
        if "properties" in kind:
            result["properties"] = {name: convert(field, name) for name, field in kind["properties"].items()}
            required = kind.get("required", [])
            for name, field in kind["properties"].items():
                if defaults and name not in required and "anyOf" not in field:
                    result["properties"][name]["default"] = _default(result["properties"][name], field)
            result |= {"required": list(required)} if required else {}
            result |= _rules(SECTIONS[kind["title"]], result["properties"]) if kind["title"] in SECTIONS else {}
        elif kind["type"] == "object":
            result["x-kubernetes-preserve-unknown-fields"] = True
        elif kind["type"] == "array":
            result["items"] = convert(kind["items"])
            if key in _LIST_KEYS:
                result |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [_LIST_KEYS[key]]}
        return result

    return convert(whole)


def _default(converted: Schema, field: Schema) -> Any:
    if converted["type"] == "object":
        # Filled in, since the API server tries a section's rules on its default as it stands.
        inner = converted.get("properties", {}).items()
        return {name: copy.deepcopy(each["default"]) for name, each in inner if "default" in each}
    return [] if converted["type"] == "array" else field["default"]


def _rules(section: type[Section], properties: Schema) -> Schema:
    rules = dict(section.CEL)
    result: Schema = {}
    names = [section.key(field) for field in section.ONE_OF]
    # CEL gives the better message, but cannot see a field that has no type.
    if any("type" not in properties[name] for name in names):
        result["oneOf"] = [{"required": [name]} for name in names]
    elif names:
        count = " + ".join(f"(has(self.{name}) ? 1 : 0)" for name in names)
        rules[f"{count} == 1"] = f"set exactly one of {', '.join(names)}"
    validations = [{"rule": rule, "message": message} for rule, message in rules.items()]
    return result | ({"x-kubernetes-validations": validations} if rules else {})


def _subclasses(base: type[Section]) -> list[type[Section]]:
    return [each for child in base.__subclasses__() for each in (child, *_subclasses(child))]


SECTIONS = {each.__name__: each for each in _subclasses(Section)}
