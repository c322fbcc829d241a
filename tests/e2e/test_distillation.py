"""Whole jobs with teachers."""

import os
import shutil
import signal

from tests.support import audit, templates, tiny

AGAIN = """
class Again:
    def reset(self): ...
    def step(self, reply):
        return "Again", sum(map(str.islower, reply)) / 100, False
"""


def test_teachers_that_die_and_scale_score_episodes_of_many_turns_beside_rewards(project, chat_models):
    # This template drops earlier reasoning, so an episode has several sequences.
    project.model, chat = chat_models["qwen3"], templates.STYLES["qwen3"]
    tiny.save(project.folder / "one", seed=1, chat=chat, max_position_embeddings=4096)
    tiny.save(project.folder / "two", "qwen3", seed=2, chat=chat, hidden_size=32)
    project.write("again.py", AGAIN)
    turns = {"environment": {"python": "again.py:Again"}, "maxTurns": 3, "prefill": "<think>\nhm\n</think>\n\n"}
    project.manifest(
        tasks=[
            project.task("turns", teacher={"name": "one"}, **turns),
            project.task("single", teacher={"name": "two"}),
            project.task("untaught"),
        ],
        algorithm={"groupSize": 3, "groupsPerStep": 3, "maxStaleness": 0, "teacherCoefficient": 0.4},
        training={"steps": 4, "learningRate": 1e-3},
        coordinator={"workers": 1},
    )
    project.hold_at(1)
    project.start()
    project.wait_for(project.lines)
    os.kill(killed := project.pids()["teacher-1"], signal.SIGKILL)
    project.hold_at(2)
    project.wait_for(lambda: len(project.lines()) == 2)
    assert project.pids()["teacher-1"] != killed
    project.kuberl("scale", "run", "2", "--role=teacher")
    project.wait_for(lambda: project.is_ready("teacher-2") and project.is_ready("teacher-3"))
    project.freeze(project.pids()["teacher-0"])
    project.hold_at(3)
    project.wait_for(lambda: len(project.lines()) == 3)
    assert "kuberl_teacher_scored_tokens_total{" in project.get("teacher-2", "/metrics")
    project.hold_at(None)
    project.finish()
    assert not any(line["failed_episodes"] for line in project.lines())
    assert len(project.journal()[1]) > 9
    audit.assert_teachers_are_exact(project)
    audit.assert_trained_as_journalled(project)
    for teacher in ("one", "two"):
        shutil.rmtree(project.folder / teacher)
    audit.assert_replay_gives_the_same_bits(project)


def test_distill_needs_no_reward_and_brings_the_model_nearer_its_teacher(project):
    tiny.save(project.folder / "teacher", seed=1)
    task = project.task(teacher={"name": "teacher"}, rewards=[])
    project.manifest(
        tasks=[task],
        evaluation={"tasks": [task], "temperature": 1, "samples": 16},
        algorithm={"name": "distill", "groupSize": 16, "groupsPerStep": 4, "maxStaleness": 1},
        sampling={"maxNewTokens": 4},
        training={"steps": 8, "learningRate": 3e-3},
    )
    assert "teacher KL" in project.train().stdout
    before, after = project.lines("evaluations.jsonl")
    assert after["teacher_kl"] < 0.9 * before["teacher_kl"] and after["reward_mean"] is None
    assert {line["staleness_max"] for line in project.lines()} == {0, 1}
    assert all(line["groups"] == {"trained": 4} and line["reward_mean"] is None for line in project.lines())
    audit.assert_teachers_are_exact(project)
    audit.assert_trained_as_journalled(project)
