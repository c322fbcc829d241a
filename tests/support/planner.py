"""The operator's plan, run against a cluster that is only a few dicts."""

import copy
import json
from datetime import UTC, datetime, timedelta

from kuberl_operator import certificates
from kuberl_operator.observed import Observed
from kuberl_operator.plan import Settings, parse, plan
from kuberl_operator.status import Images

NEEDS = [{"role": "trainer", "memory": 40 << 30, "disk": 15 << 30}, {"role": "rollout", "memory": 1 << 30, "disk": 0}]


class World:
    """Remembers what each plan asked for, and lets a test say what became of it."""

    def __init__(self, mode="ReadWriteMany", **spec):
        task = {"name": "t", "data": {"path": "x"}, "rewards": [{"builtin": "math"}]}
        spec = {"model": {"name": "m"}, "tasks": [task], "training": {"steps": 9}, "trainer": {"replicas": 2}} | spec
        names = {
            "name": "j",
            "namespace": "ns",
            "uid": "12345678",
            "generation": 1,
            "creationTimestamp": "2029-06-01T00:00:00Z",
        }
        self.job = {"apiVersion": "kuberl.dev/v1alpha1", "kind": "RLJob", "metadata": names, "spec": spec}
        made = {"creationTimestamp": "2029-06-01T00:00:01Z", "labels": {"kuberl.dev/job": "j"}}
        self.claims = {"j-runs": {"metadata": made, "spec": {"accessModes": [mode]}, "status": {"phase": "Bound"}}}
        self.pods, self.children, self.events = {}, {}, []
        self.now, self.images = datetime(2030, 1, 1, tzinfo=UTC), Images(cpu="cpu:1", cuda="cuda:1")

    def plan(self, **seen):
        observed = Observed(self.job, self.pods, self.children, self.claims, **seen)
        before = copy.deepcopy(observed)
        planned = plan(observed, parse(self.job), Settings(self.images, "system"), self.now)
        assert observed == before
        return planned

    def step(self, seconds=0, **seen):
        self.now += timedelta(seconds=seconds)
        self.last = planned = self.plan(**seen)
        self.job["status"] = planned.status.json_value()
        self.events += [event.reason for event in planned.events]
        for each in planned.delete:
            grace = each.grace_seconds or 30
            until = (self.now + timedelta(seconds=grace)).isoformat()
            each.target["metadata"] |= {"deletionTimestamp": until, "deletionGracePeriodSeconds": grace}
        issued = certificates.issue(self.job, self.children, self.now) if planned.issue_certificates else ()
        self.children |= {each["metadata"]["name"]: each for each in (*issued, *planned.apply)}
        self.pods |= {pod["metadata"]["name"]: pod for pod in planned.create}
        return planned.status

    def start(self):
        if self.step().pods[0].role == "check":
            self.end("check-0", 0, json.dumps(NEEDS))
            self.step()
            self.reap()
        for pod in self.pods.values():
            pod["spec"]["nodeName"] = "node"
            pod.setdefault("status", {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]})
        self.step()
        return self

    def pod(self, place):
        name = next(slot["name"] for slot in self.job["status"]["pods"] if f"{slot['role']}-{slot['index']}" == place)
        return self.pods[name]

    def end(self, place, code, message="", reason="Error"):
        ended = {"exitCode": code, "message": message, "reason": reason, "finishedAt": self.now.isoformat()}
        phase = "Failed" if code else "Succeeded"
        self.pod(place)["status"] = {
            "phase": phase,
            "containerStatuses": [{"name": "main", "state": {"terminated": ended}}],
        }

    def disrupt(self, place, kind="DisruptionTarget"):
        self.pod(place)["status"]["conditions"] = [{"type": kind, "status": "True", "reason": "Preempted"}]

    def cannot_place(self, place):
        refused = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "no node"}
        self.pod(place)["spec"].pop("nodeName", None)
        self.pod(place)["status"] = {"conditions": [refused | {"lastTransitionTime": self.now.isoformat()}]}

    def reap(self):
        self.pods = {name: pod for name, pod in self.pods.items() if "deletionTimestamp" not in pod["metadata"]}

    def made(self):
        return places(self.last.create)

    def deleted(self):
        return places(each.target for each in self.last.delete)


def places(objects):
    return sorted(each["metadata"]["name"][2:-6] for each in objects)
