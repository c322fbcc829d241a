"""A job with tools and an agent, whose code runs in the sandbox's `restricted` pod."""

import json

from tests.cluster.kube import until
from tests.support.stage import call

AGENT = """
import json, urllib.request

def agent(base_url, api_key, messages):
    body, headers = json.dumps({"messages": messages}).encode(), {"Authorization": f"Bearer {api_key}"}
    reply = json.load(urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers)))
    return len(reply["choices"][0]["message"]["content"])
"""


def test_a_tool_using_job_completes(space, project, chat_models):
    files = {"model": chat_models["chatml"], "agent.py": project.write("agent.py", AGENT)}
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
                "rewards": [{"builtin": "code"}],
            },
            {
                "name": "code",
                "data": data,
                "prefill": "```python\nf = lambda: 1\n```\n",
                "rewards": [{"builtin": "code"}],
            },
            {"name": "agent", "data": data, "agent": {"python": "/data/agent.py:agent"}},
        ],
        algorithm={"groupSize": 2, "groupsPerStep": 3},
        sampling={"maxNewTokens": 8},
        env=[{"name": "TOKEN", "value": "s3cret"}],
        sandbox={"replicas": 2},
        backoffLimit=0,
    )
    pod = until(lambda: space.pods().get("sandbox-1"))
    assert [volume["name"] for volume in pod["spec"]["volumes"]] == ["identity", "home"]
    assert "s3cret" not in json.dumps(pod) and "train.jsonl" not in json.dumps(pod)
    assert space.get("networkpolicy/test-egress")["spec"].keys() == {"podSelector", "policyTypes"}

    space.wait(phase="Complete")
    until(lambda: not space.pods())
    space.disk.fetch(f"{space.name}/{space.name}/test", project.run)
    for line in project.lines():
        assert line["episodes"] == 6 and line["logprob_gap"] < 0.1
    rows = [row for step in project.journal().values() for row in step]
    assert {row["reward"] for row in rows if row["task"] == "code"} == {1}
    for messages in (json.loads(row["messages"]) for row in rows if row["task"] == "tools"):
        assert messages[2]["content"] == "42" and "PermissionError" in messages[3]["content"]
