"""One job with tools, a teacher and an agent, watched as it runs. Its code runs in a `restricted` sandbox pod."""

import contextlib
import json
import os
import time

import pytest

from tests.cluster import kube, monitoring
from tests.cluster.kube import until
from tests.support.jobs import Project
from tests.support.stage import call

AGENT = """
import json, os, pathlib, time, urllib.request

def agent(base_url, api_key, messages):
    data = pathlib.Path("/data")
    while len(list(data.glob("*/test/journal/*"))) >= int((data / "hold").read_text()):
        time.sleep(0.2)
    body, headers = json.dumps({"messages": messages}).encode(), {"Authorization": f"Bearer {api_key}"}
    reply = json.load(urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers)))
    return len(reply["choices"][0]["message"]["content"])

messages = json.load(open(os.environ["KUBERL_MESSAGES_FILE"]))
print(agent(os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"], messages))
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", os.environ.get("KUBERL_TEST_KUBECONFIG", ""))
        yield Project(tmp_path_factory.mktemp("tools"), None)


@pytest.fixture(scope="module")
def space(disk, project, chat_models):
    space = kube.Space(disk)
    files = {"model": chat_models["chatml"], "agent.py": project.write("agent.py", AGENT)}
    files["hold"] = project.write("hold", "1")
    space.mount(
        files | {"train.jsonl": project.rows("train.jsonl", [{"prompt": "?", "test_list": ["assert f() == 1"]}])}
    )
    data, calls = {"path": "/data/train.jsonl"}, call("python", code="print(6 * 7)")
    calls += call("python", code="open('/kuberl/identity/tls.key')")
    space.apply(
        tasks=[
            {
                "name": "tools",
                "data": data,
                "tools": [{"builtin": "python"}],
                "prefill": calls,
                "teacher": {"name": "/data/model"},
                "rewards": [{"builtin": "code"}],
            },
            {
                "name": "code",
                "data": data,
                "prefill": "```python\nf = lambda: 1\n```\n",
                "rewards": [{"builtin": "code"}],
            },
            {"name": "agent", "data": data, "agent": {"command": "python /data/agent.py"}},
        ],
        evaluation={"tasks": [{"name": "held", "data": data, "rewards": [{"builtin": "code"}]}]},
        algorithm={"groupSize": 2, "groupsPerStep": 3, "maxStaleness": 0, "teacherCoefficient": 1},
        training={"steps": 4},
        sampling={"maxNewTokens": 8},
        env=[{"name": "TOKEN", "value": "s3cret"}],
        trainer={"processes": 2},
        sandbox={"replicas": 2},
        coordinator={"workers": 2},
        backoffLimit=0,
    )
    yield space
    space.close()


def hold_at(space, step):
    space.disk.sh(f"cd /disk/{space.name}; echo {step} > hold.new; mv hold.new hold")


def watch(space, project, command, *flags, **options):
    return project.kuberl(command, "test", *flags, "-n", space.name, **options)


def test_the_sandbox_has_nothing_of_the_jobs(space):
    pod = until(lambda: space.pods().get("sandbox-1"))
    assert [volume["name"] for volume in pod["spec"]["volumes"]] == ["identity", "home"]
    assert "s3cret" not in json.dumps(pod) and "train.jsonl" not in json.dumps(pod)
    assert space.get("networkpolicy/test-egress")["spec"].keys() == {"podSelector", "policyTypes"}


@kube.needs_own_cluster
def test_prometheus_finds_every_pod_and_every_panel_has_data(space, project):
    with monitoring.prometheus(project.folder) as query:
        space.wait(step=1)
        # A rate needs a scrape after step 1, which makes the series, and before the steps that raise them.
        scraped = f'timestamp(process_cpu_seconds_total{{namespace="{space.name}", rljob="test"}}) > {time.time()}'
        until(lambda: len(query(scraped)) == 10)  # nine pods, and the trainer's has two ranks
        hold_at(space, 3)
        space.wait(step=3)
        until(lambda: query(f'kuberl_step{{namespace="{space.name}"}} == 3'))
        until(lambda: len(query(f'kuberl_trainer_tokens_total{{namespace="{space.name}"}}')) == 2)
        queries = list(monitoring.panel_queries(space.name))
        assert len(queries) > 30
        with contextlib.suppress(AssertionError):
            until(lambda: all(map(query, queries)), 30)
        assert [each for each in queries if not query(each)] == []


def test_the_pod_monitors_name_labels_and_ports_that_exist(space):
    made = monitoring.for_prometheus_operator("--set=monitoring.stalledAfter=2h,monitoring.labels.release=stack")
    assert [each["metadata"]["labels"]["release"] for each in made.values()] == ["stack"] * 3
    assert made["PrometheusRule/kuberl-operator"]["spec"]["groups"][0]["rules"][1]["for"] == "2h"
    for name, namespace, count in (("kuberl-operator", kube.SYSTEM, 1), ("kuberl-operator-jobs", space.name, 9)):
        selector, (endpoint,) = (made[f"PodMonitor/{name}"]["spec"][key] for key in ("selector", "podMetricsEndpoints"))
        labels = [f"{key}={value}" for key, value in selector.get("matchLabels", {}).items()]
        labels += [each["key"] for each in selector.get("matchExpressions", ())]
        ports = kube.kubectl("get", "pods", "-n", namespace, "-l", ",".join(labels), "-o=jsonpath={..ports[*].name}")
        assert ports.split().count(endpoint["port"]) == count


def test_the_command_line_reads_a_running_job(space, project):
    space.wait(step=lambda step: step >= 1)
    status = json.loads(watch(space, project, "status", "--json").stdout)
    assert (status["state"], status["steps"], status["last_step"]["episodes"]) == ("running", 4, 6)
    assert "42" in watch(space, project, "episodes", "--task=tools", "--step=1").stdout
    assert "did you mean 'tools'" in watch(space, project, "episodes", "--task=tool", status=2).stderr
    shown = watch(space, project, "logs", "coordinator").stdout
    assert "journalled step 1" in shown and "trainer-0" not in {line.split()[0] for line in shown.splitlines()}
    assert "⟦" in watch(space, project, "episodes", "--evaluation", "--row=0").stdout
    logged = space.kubectl("logs", space.names()["coordinator-0"]).splitlines()
    line = json.loads(next(line for line in logged if "journalled step 1" in line))
    assert (line["job"], line["role"], line["step"]) == ("test", "coordinator", 1)


def test_a_teacher_is_scaled_and_replaced_under_the_running_job(space, project):
    before = space.names()
    watch(space, project, "scale", "2", "--role=teacher")
    until(lambda: "teacher-1" in space.names())
    space.kubectl("delete", "pod", before.pop("teacher-0"))
    until(lambda: "teacher-0" in space.names())
    assert before.items() <= space.names().items()


def test_it_completes_and_can_still_be_read(space, project):
    hold_at(space, 99)
    assert "journalled step 4" in watch(space, project, "logs", "--follow").stdout
    space.wait(phase="Complete")
    until(lambda: not space.pods())
    assert "test, complete" in (status := watch(space, project, "status").stdout) and "Bottleneck" in status
    watch(space, project, "report")
    assert "evaluation: held" in (project.folder / "report.html").read_text()
    assert "reader" not in space.kubectl("get", "pods")
    space.disk.fetch(f"{space.name}/{space.name}/test", project.run)
    for line in project.lines():
        assert line["episodes"] == 6 and line["logprob_gap"] < 0.1 and abs(line["teacher_kl"]) < 0.1
    compared = json.loads(watch(space, project, "compare", "./run", "--json").stdout)
    assert compared["settings"] == {} and [each["rows"] for each in compared["evaluations"]["held"]["differences"]] == [
        1,
        1,
    ]
    rows = [row for step in project.journal().values() for row in step]
    assert {row["reward"] for row in rows if row["task"] == "code"} == {1}
    for messages in (json.loads(row["messages"]) for row in rows if row["task"] == "tools"):
        assert messages[2]["content"] == "42" and "PermissionError" in messages[3]["content"]
