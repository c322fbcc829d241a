"""Whole jobs on the real SGLang."""

import re

import psutil
import pytest

from tests.sglang.on_cpu import ROLLOUT
from tests.support import audit, tiny

DISTILL = {"name": "distill", "groupSize": 4, "groupsPerStep": 2, "maxStaleness": 0}


def test_a_scheduler_is_killed_in_mid_generation_and_the_job_goes_on(project):
    def metric(name):
        found = re.search(rf"^kuberl_rollout_{name}{{.*}} (\S+)", project.get("rollout-0", "/metrics") or "", re.M)
        return float(found[1]) if found else 0

    project.model = tiny.save(project.folder / "long", max_position_embeddings=1024)
    project.manifest(
        algorithm={"groupSize": 4, "groupsPerStep": 4, "maxStaleness": 1},
        sampling={"temperature": 0.7, "maxNewTokens": 80},
        training={"epochs": 2, "learningRate": 1e-3},
        checkpoint={"everySteps": 1},
        rollout=ROLLOUT,
    )
    project.start()
    project.wait_for(lambda: project.lines() and metric("open_requests") >= 4)
    children = psutil.Process(project.pids()["rollout-0"]).children()
    [scheduler] = (each for each in children if "scheduler" in " ".join(each.cmdline()))
    scheduler.kill()
    project.finish()
    assert "one of SGLang's processes has died" in project.log("rollout-0")
    assert project.log("rollout-0").count("engine sglang") == 2
    assert not any(line["failed_episodes"] for line in project.lines())
    audit.assert_each_row_once(project, rows=12, epochs=2, group_size=4)
    audit.assert_sampler_is_exact(project)
    audit.assert_trained_as_journalled(project)


@pytest.mark.exhaustive
def test_fused_experts_reach_a_replica_that_sleeps_in_between(project):
    """SGLang records routes only with CUDA, so tests/gpu has those."""
    project.model = tiny.save(project.folder / "experts", "qwen3_moe", **tiny.EXPERTS)
    project.manifest(checkpoint={"everySteps": 1}, rollout=ROLLOUT)
    project.train("rollout.colocate=true")
    assert project.log("rollout-0").count("asleep for the trainer's turn") >= 3
    assert all(line["grad_norm"] > 0 and line["logprob_gap"] < 1e-4 for line in project.lines())
    audit.assert_sampler_is_exact(project)


@pytest.mark.exhaustive
def test_a_teacher_scores_sequences_that_fill_its_context(project):
    tiny.save(project.folder / "teacher", "qwen3", seed=1)
    project.rows("train.jsonl", [{"prompt": "question " * 20 + str(number)} for number in range(4)])
    project.manifest(tasks=[project.task(teacher={"name": "teacher"})], teacher=ROLLOUT, algorithm=DISTILL)
    shown = project.kuberl("check", "job.yaml").stdout
    longest = int(re.search(r"prompts of up to (\d+)", shown)[1]) + 8
    # The prompt is then computed in several chunks.
    limits = {"context_length": longest, "chunked_prefill_size": 32}
    project.train(*(f"teacher.engineArgs.{name}={value}" for name, value in limits.items()))
    assert "engine sglang" in project.log("teacher-0")
    assert max(len(row["token_ids"]) for row in project.journal()[1]) == longest
    audit.assert_teachers_are_exact(project)


@pytest.mark.exhaustive
def test_a_misspelt_engine_argument_is_refused(project):
    project.manifest(rollout=ROLLOUT)
    assert "did you mean 'page_size'?" in project.train("rollout.engineArgs.pagesize=4", status=2).stderr
