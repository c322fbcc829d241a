"""The operator's metrics. A scrape's own `namespace` is the operator's, so a job's is `job_namespace`."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector

from kuberl.telemetry.instruments import Metric
from kuberl_operator.status import Status
from kuberl_operator.work import Key

LEADER = Metric("gauge", "kuberl_operator_leader", "1 for the replica that acts, and 0 for one that stands by.")
QUEUED = Metric("gauge", "kuberl_operator_queued_jobs", "Jobs that wait to be, or are being, reconciled.")
RECONCILES = Metric("counter", "kuberl_operator_reconciles_total", "Looks at a job: ok, conflict or error.", "result")
RECONCILE_SECONDS = Metric("histogram", "kuberl_operator_reconcile_duration_seconds", "Time for one look at a job.")

# These have series only for the jobs that exist.
_JOB = ("job_namespace", "rljob")
_PHASE = Metric("gauge", "kuberl_operator_job_phase", "1 for the phase that a job is in.", *_JOB, "phase")
_STEP = Metric("gauge", "kuberl_operator_job_step", "A job's last finished step.", *_JOB)
_RESTARTS = Metric("counter", "kuberl_operator_job_restarts_total", "Lost pods that were replaced.", *_JOB)


class Jobs(Collector):
    def __init__(self) -> None:
        self._known: dict[Key, tuple[str, int, int]] = {}

    def note(self, key: Key, status: Status | None) -> None:
        self._known.pop(key, None)
        if status:
            self._known[key] = (status.phase, status.step, status.restarts)

    def collect(self) -> Iterator[Family]:
        phases, steps = (GaugeMetricFamily(each.name, each.meaning, labels=each.labels) for each in (_PHASE, _STEP))
        restarts = CounterMetricFamily(_RESTARTS.name, _RESTARTS.meaning, labels=_RESTARTS.labels)
        for key, (phase, step, count) in self._known.items():
            phases.add_metric([*key, phase], 1)
            steps.add_metric(key, step)
            restarts.add_metric(key, count)
        yield from (phases, steps, restarts)
