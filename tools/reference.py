"""The reference pages: the RLJob, from its schema, and the metrics."""

import importlib
import json
from collections.abc import Iterator
from typing import Any

from kuberl.spec.job import RLJob
from kuberl.telemetry.instruments import MOST_SERIES, Metric

Schema = dict[str, Any]

_INTRODUCTION = """\
# RLJob reference

<!-- Written by `make generate` from services/kuberl/spec. -->

A manifest has `apiVersion: kuberl.dev/v1alpha1`, `kind: RLJob`, `metadata.name` (up to 40 lower-case letters, digits
and dashes) and the `spec` below. It is YAML 1.2: `1e-6` is a number and `no` is a word. Relative paths start at the
manifest's folder. An unknown key, a key given twice and a setting that can have no effect are errors.
"""
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def page() -> str:
    definitions = RLJob.model_json_schema()["$defs"]
    return "\n".join([_INTRODUCTION, *_section("spec", "JobSpec", definitions, {})])


def metrics_page() -> str:
    for module in ("kuberl.telemetry.metrics", "kuberl_operator.metrics"):
        importlib.import_module(module)
    rows = (f"| `{each.name}` | {each.kind} | {', '.join(each.labels)} | {each.meaning} |\n" for each in Metric.ALL)
    return f"""# Metrics

<!-- Written by `make generate` from the two metrics.py. -->

Each process answers `/healthz`, `/readyz` and `/metrics` on a plain HTTP port. Every series of a job also has the
labels `rljob`, `role` and `replica`, as have the Prometheus client's own process metrics. A metric appears once it has
a value. Past {MOST_SERIES} series of one metric in one process, new ones share a series labelled `other`. A pod is
scraped at one port, which has the series of all its ranks.

| Name | Type | Labels | Meaning |
|---|---|---|---|
{"".join(rows)}"""


def _section(path: str, name: str, definitions: dict[str, Schema], seen: dict[str, str]) -> Iterator[str]:
    schema = definitions[name]
    children = []
    yield f"## `{path}`\n\n| Field | Type | Default | Meaning |\n|---|---|---|---|"
    for key, field in schema["properties"].items():
        kind = next((option for option in field.get("anyOf", []) if option.get("type") != "null"), field)
        child = kind.get("items", kind).get("$ref", "").rpartition("/")[2]
        if child and child not in seen:
            seen[child] = f"{path}.{key}{'[]' if 'items' in kind else ''}".removeprefix("spec.")
            children.append(child)
        if key in schema.get("required", ()):
            default = "required"
        else:
            default = "" if child or field.get("default") in (None, "") else f"`{_plain(field['default'])}`"
        meaning = " ".join(field["description"].split())
        yield f"| `{key}` | {_link(seen[child]) if child else _type(kind)} | {default} | {meaning} |"
    yield ""
    for child in children:
        yield from _section(seen[child], child, definitions, seen)


def _link(path: str) -> str:
    return f"[{path}](#{''.join(filter(str.isalnum, path)).lower()})"


def _type(kind: Schema) -> str:
    if "enum" in kind or "const" in kind:
        return ", ".join(f"`{value}`" for value in kind.get("enum") or [kind["const"]])
    if kind["type"] == "array":
        return f"list of {_type(kind['items'])}"
    bounds = [f"{sign} {_plain(kind[bound])}" for bound, sign in _BOUNDS.items() if bound in kind]
    return f"{'mapping' if kind['type'] == 'object' else kind['type']} {', '.join(bounds)}".strip()


def _plain(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else json.dumps(value).strip('"')
