"""The public surface, a name on each line. `python -m tests.support.surface` prints it."""

import argparse
import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import yaml

import kuberl.telemetry.metrics
import kuberl.v1
import kuberl_operator.metrics  # noqa: F401
from kuberl.cli.main import parser
from kuberl.telemetry.instruments import Metric

CHART = Path(__file__).parents[2] / "charts/kuberl"


def settings(schema, path):
    yield f"setting {path} is {schema.get('type', 'of several types')}"
    yield from (f"setting {path} takes {value}" for value in schema.get("enum", ()))
    # A setting that takes some names or else a reference lists the names in its pattern.
    yield from (f"setting {path} takes {name}" for name in re.findall(r"[(|]([\w-]+)(?=\|)", schema.get("pattern", "")))
    for name, field in schema.get("properties", {}).items():
        yield from settings(field, f"{path}.{name}")
        if name not in schema.get("required", ()):
            yield f"setting {path}.{name} is optional"
    if "items" in schema:
        yield from settings(schema["items"], f"{path}[]")


def commands(command, path):
    yield f"command {path}"
    positionals = [action for action in command._actions if not action.option_strings]
    for action in command._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from commands(inner, f"{path} {name}")
            continue
        for name in action.option_strings or [f"argument {positionals.index(action) + 1}"]:
            yield f"command {path} {name}" + (" alone" if action.nargs == 0 else "")
            yield from (f"command {path} {name} takes {choice}" for choice in action.choices or ())
            if not action.required:
                yield f"command {path} {name} is optional"


def operator_flags():
    usage = subprocess.run([sys.executable, "-m", "kuberl_operator", "--help"], capture_output=True, check=True).stdout
    return (f"command kuberl-operator {flag}" for flag in re.findall(r"--[a-z-]+", usage.decode()))


def protos():
    for module in pkgutil.iter_modules(kuberl.v1.__path__):
        if module.name.endswith("_pb2"):
            file = importlib.import_module(f"kuberl.v1.{module.name}").DESCRIPTOR
            yield from messages(file.message_types_by_name.values(), file.enum_types_by_name.values())
            for method in (method for service in file.services_by_name.values() for method in service.methods):
                takes = "stream " * method.client_streaming + method.input_type.full_name
                gives = "stream " * method.server_streaming + method.output_type.full_name
                yield f"proto {method.full_name}({takes}) returns {gives}"


def messages(types, enums):
    yield from (f"proto {enum.full_name}.{value.name} = {value.number}" for enum in enums for value in enum.values)
    for message in types:
        yield f"proto {message.full_name}"
        for field in message.fields:
            kind = named.full_name if (named := field.message_type or field.enum_type) else f"type {field.type}"
            yield f"proto {field.full_name} = {field.number}, {'repeated ' * field.is_repeated}{kind}"
        yield from messages(message.nested_types, message.enum_types)


def chart_values(values, path=""):
    for name, value in values.items():
        yield f"chart {path}{name}"
        if isinstance(value, dict):
            yield from chart_values(value, f"{path}{name}.")


def metrics():
    for metric in Metric.ALL:
        yield f"metric {metric.name} is a {metric.kind}"
        yield from (f"metric {metric.name} has label {label}" for label in metric.labels)


def surface():
    (version,) = yaml.safe_load((CHART / "files/crd.yaml").read_text())["spec"]["versions"]
    return {
        *settings(version["schema"]["openAPIV3Schema"], version["name"]),
        *commands(parser(), "kuberl"),
        *operator_flags(),
        *protos(),
        *chart_values(yaml.safe_load((CHART / "values.yaml").read_text())),
        *metrics(),
    }


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
