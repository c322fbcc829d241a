"""An episode's verdict: each of its task's rewards, weighted and summed."""

import base64
import json
import logging
import math
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from kuberl.reward import graders
from kuberl.reward.judge import Judges
from kuberl.reward.pool import OverLimitError, Pool, WorkerLostError
from kuberl.spec.job import JobSpec
from kuberl.spec.tasks import Reward, Task
from kuberl.telemetry import metrics
from kuberl.text import encodable
from kuberl.v1.reward_pb2 import Verdict

if TYPE_CHECKING:
    from kuberl.reward.classifier import Classifier

log = logging.getLogger(__name__)

# An error may be transient, as when a reward calls out over a network.
ATTEMPTS = 2


class Scorer:
    def __init__(
        self,
        spec: JobSpec,
        workers: int,
        columns: Mapping[str, Collection[str]] | None = None,
        *,
        builtins_only: bool = False,
        weights: bool = True,
    ) -> None:
        """`columns`, by task's place in the manifest, lets batched functions be checked against their rows.

        Without `weights`, reward models are checked but cannot score.
        """
        self._sandbox = spec.sandbox_in_use
        self._tasks = {(task.name, evaluation): (place, task) for place, task, evaluation in spec.all_tasks()}
        rewards = {
            f"{place}.rewards.{index}": (
                reward.model_dump() | {"timeoutSeconds": self._seconds(reward)},
                sorted(columns[place]) if columns and place in columns else None,
                spec.sandbox_in_use is not None,
            )
            for place, task in self._tasks.values()
            for index, reward in enumerate(task.rewards)
            if reward.builtin or (reward.python and not builtins_only)
        }
        self._pool = Pool(rewards, workers)
        self._judges = Judges()
        self._timed_out: set[str] = set()  # the rewards of which that has been logged
        self._classifiers: dict[str, Classifier] = {}  # tasks that name one model share it
        for place, task in () if builtins_only else self._tasks.values():
            for index, reward in enumerate(task.rewards):
                if reward.model and _model_key(reward) not in self._classifiers:
                    from kuberl.reward import classifier  # it imports torch, which most jobs do not need here

                    made = self._classifiers[_model_key(reward)] = classifier.Classifier(
                        reward, f"{place}.rewards.{index}"
                    )
                    if weights:
                        made.load(gpu=bool(spec.reward.gpus), threads=workers)

    async def __aenter__(self) -> "Scorer":
        try:
            await self._pool.start()
        except BaseException:
            await self._pool.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._judges.close()
        await self._pool.close()

    async def score(
        self, task_name: str, evaluation: bool, episode: Mapping[str, Any], sandbox: Mapping[str, str] | None = None
    ) -> Verdict:
        """`sandbox` has the `address` and `lease` of the episode's folder, and the `identity` to call it with."""
        place, task = self._tasks[task_name, evaluation]
        results = []
        for index, reward in enumerate(task.rewards):
            with metrics.GRADING_SECONDS(reward.score_name).time():
                results.append(result := await self._grade(place, task, index, episode, sandbox))
            status = "error" if {"error", "lost"} & result.keys() else "timeout" if result.get("timeout") else "ok"
            metrics.GRADINGS(reward.score_name, status).inc()
            if status == "timeout" and reward.score_name not in self._timed_out:
                self._timed_out.add(reward.score_name)
                log.warning(
                    "reward %s passed its timeoutSeconds (%g) or its memory limit, and scores 0 each time it does",
                    reward.score_name,
                    self._seconds(reward),
                )
        return combine(task.rewards, results)

    async def rejects_label(self, task_name: str, evaluation: bool, episode: Mapping[str, Any]) -> str | None:
        """The name of a built-in grader that would not accept this row's own label, if there is one."""
        place, task = self._tasks[task_name, evaluation]
        for index, reward in enumerate(task.rewards):
            for reply in graders.model_answers(reward.builtin or "", episode["answer"]):
                result = await self._grade(place, task, index, {**episode, "completion": reply})
                if result.get("score") != 1:
                    return reward.builtin
        return None

    def _seconds(self, reward: Reward) -> float:
        if reward.builtin == "code" and self._sandbox:
            return reward.timeout_seconds or self._sandbox.limits.seconds
        return reward.seconds

    async def _grade(
        self, place: str, task: Task, index: int, episode: Mapping[str, Any], sandbox: Mapping[str, str] | None = None
    ) -> dict[str, Any]:
        reward = task.rewards[index]
        # The environment's worker has run those that may read it.
        if graded := episode.get("graded", {}).get(str(index)):
            return dict(graded)
        if reward.judge:
            return await self._judges.grade(reward, episode)
        if reward.model:
            return await self._classifiers[_model_key(reward)].grade(episode)
        # Workers speak JSON. `files` has the episode's images, by hash.
        files = episode.get("files", {}) if reward.python else {}
        episode = {**episode, "files": {name: base64.b64encode(data).decode() for name, data in files.items()}}
        request = {"place": f"{place}.rewards.{index}", "task": task.name, "episode": episode, "sandbox": sandbox}
        # The code reward keeps its own time, which leaves out the cost of reaching the sandbox.
        seconds = self._seconds(reward) + (300 if reward.builtin == "code" else 0)
        for _ in range(ATTEMPTS):
            try:
                result = await self._pool.grade(request, seconds)
            except OverLimitError:
                return {"timeout": True}
            except WorkerLostError as error:
                result = {"error": f"failed: {error}"}
            if "error" not in result:
                break
        return result


def _model_key(reward: Reward) -> str:
    return json.dumps([reward.model, reward.args], sort_keys=True)


def combine(rewards: list[Reward], results: list[dict[str, Any]]) -> Verdict:
    verdict = Verdict(status=Verdict.OK)
    details = dict[str, Any]()
    applied = False
    for reward, result in zip(rewards, results, strict=True):
        name = reward.score_name
        if "lost" in result:
            return Verdict(status=Verdict.SANDBOX_LOST, error="the sandbox was lost")
        if "error" in result:
            return Verdict(status=Verdict.ERROR, error=encodable(f"reward {name} {result['error']}"))
        if result.get("timeout"):
            verdict.status = Verdict.TIMEOUT
            verdict.timeouts += 1
            result = {"score": 0.0, "numbers": {}, "details": {"timeout": True}}
        if result["score"] is not None:
            applied = True
            verdict.scores[name] = result["score"]
            verdict.reward += reward.weight * result["score"]
        verdict.scores.update({f"{name}/{key}": number for key, number in result["numbers"].items()})
        details |= {f"{name}/{key}": value for key, value in result["details"].items()}
    if not applied:
        verdict.status, verdict.error = Verdict.NONE_APPLIED, "no reward applied: every one returned None"
    if not math.isfinite(verdict.reward):
        return Verdict(status=Verdict.ERROR, error="the weighted sum of the rewards is not finite")
    verdict.details_json = json.dumps(details)
    return verdict
