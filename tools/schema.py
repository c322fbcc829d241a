"""The RLJob's JSON Schema, for editors."""

import json

import crd
from kuberl.spec.job import RLJob


def text() -> str:
    schema = RLJob.model_json_schema()
    for section in crd.SECTIONS.values():
        if section.ONE_OF:
            keys = map(section.key, section.ONE_OF)
            choices = [{"required": [key], "properties": {key: {"not": {"type": "null"}}}} for key in keys]
            schema["$defs"][section.__name__]["oneOf"] = choices
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}, indent=1) + "\n"
