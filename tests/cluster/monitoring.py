"""A real Prometheus, set up as the docs say, and what the chart would have it and Grafana do."""

import contextlib
import json
import math
import os
import socket
import subprocess
import urllib.parse
import urllib.request

import yaml

from tests.cluster import kube

ROOT = kube.CHART.parents[1]


@contextlib.contextmanager
def prometheus(folder):
    """Gives a function from a query to its finite results."""
    config = yaml.safe_load((ROOT / "docs/monitoring.md").read_text().split("```yaml")[1].partition("```")[0])
    config["scrape_configs"][0]["kubernetes_sd_configs"][0]["kubeconfig_file"] = os.environ["KUBERL_TEST_KUBECONFIG"]
    config["scrape_configs"][0]["scrape_interval"] = "2s"
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def query(text):
        with urllib.request.urlopen(f"http://{address}/api/v1/query?query={urllib.parse.quote(text)}") as response:
            return [each for each in json.load(response)["data"]["result"] if math.isfinite(float(each["value"][1]))]

    command = [ROOT / ".cache/prometheus/bin/prometheus", f"--web.listen-address={address}", "--log.level=warn"]
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            yield query
        finally:
            process.kill()


def panel_queries(namespace):
    """From the ConfigMap that Grafana's sidecar would read."""
    (found,) = json.loads(kube.kubectl("get", "cm", "-n", kube.SYSTEM, "-l=grafana_dashboard=1", "-o=json"))["items"]
    assert len(found["data"]) == 3
    values = {"$namespace": namespace, "$job": "test", "$window": "10m", "$__rate_interval": "10m"}
    for text in found["data"].values():
        for name, value in values.items():
            text = text.replace(name, value)
        yield from (target["expr"] for panel in json.loads(text)["panels"] for target in panel["targets"])


def for_prometheus_operator(*flags):
    """The chart's objects of that operator's kinds, by kind and name."""
    versions = [f"--api-versions=monitoring.coreos.com/v1/{kind}" for kind in ("PodMonitor", "PrometheusRule")]
    made = yaml.safe_load_all(kube.run("helm", "template", "kuberl", kube.CHART, *versions, *flags))
    return {f"{o['kind']}/{o['metadata']['name']}": o for o in made if o and "coreos" in o["apiVersion"]}
