"""Episodes in worker processes."""

import json
import os
import re
import signal

from tests.e2e.test_multi_turn import CODE
from tests.support import audit
from tests.support.jobs import alive, until

# Each episode notes that it began. The first episode of row 3 then waits until the file `go` exists.
STRAGGLER = """
import pathlib, time
here = pathlib.Path(__file__).parent

class Straggler:
    def reset(self, answer):
        with (here / "begun").open("a") as begun:
            print(answer, file=begun)

    def step(self, reply, answer):
        if answer == 3 and not (here / "waiting").exists():
            (here / "waiting").touch()
            while not (here / "go").exists():
                time.sleep(0.05)
        return None, len(set(reply)), True
"""


def workers(project):
    """The process id of each worker, for every start so far."""
    return list(map(int, re.findall(r"worker \d+ is process (\d+)", project.log("coordinator-0"))))


def episodes(project):
    keys = ("token_ids", "loss_mask", "messages", "reward", "advantage")
    return {row["episode_id"]: [row[key] for key in keys] for rows in project.journal().values() for row in rows}


def test_results_do_not_depend_on_the_number_of_workers(project, chat_models):
    project.model = chat_models["chatml"]
    project.write("code.py", CODE)
    tasks = [
        project.task("plain"),
        project.task("environment", environment={"python": "code.py:Again"}, maxTurns=2),
        project.task("agent", agent={"python": "code.py:agent"}, rewards=[]),
    ]
    project.manifest(
        tasks=tasks,
        evaluation={"tasks": tasks[:1], "temperature": 1.0},
        algorithm={"groupSize": 3, "groupsPerStep": 6, "maxStaleness": 0},
        training={"steps": 2, "learningRate": 1e-3},
    )
    found = []
    for count in (0, 3):
        project.run = project.folder / f"run-{count}"
        project.train(f"coordinator.workers={count}")
        assert len(workers(project)) == count
        until(lambda: not any(map(alive, workers(project))))
        assert [line["episodes"] for line in project.lines()] == [18, 18]
        found.append((episodes(project), [line["reward_mean"] for line in project.lines("evaluations.jsonl")]))
    assert found[0] == found[1]


def test_a_lost_worker_costs_only_its_open_episodes(project):
    project.write("straggler.py", STRAGGLER)
    project.manifest(
        tasks=[project.task(environment={"python": "straggler.py:Straggler"}, rewards=[])],
        algorithm={"groupSize": 4, "groupsPerStep": 12, "maxStaleness": 0},
        training={"epochs": 1, "learningRate": 1e-3},
        coordinator={"workers": 2},
    )
    project.start()
    project.wait_for((project.folder / "waiting").exists)

    def begun():
        return sorted(map(int, (project.folder / "begun").read_text().split()))

    def open_episodes():
        return sum(
            map(
                float,
                re.findall(r"^kuberl_open_episodes\S* (\S+)", project.get("coordinator-0", "/metrics") or "", re.M),
            )
        )

    project.wait_for(lambda: len(begun()) == 48 and open_episodes() == 1)
    coordinator = project.pids()["coordinator-0"]
    for pid in workers(project):
        os.kill(pid, signal.SIGKILL)
    project.wait_for(lambda: len(begun()) > 48)
    assert project.pids()["coordinator-0"] == coordinator
    (project.folder / "go").touch()
    project.finish()
    assert begun() == sorted([*range(12)] * 4 + [3]) and len(workers(project)) == 4
    audit.assert_each_row_once(project, rows=12, epochs=1, group_size=4)
    audit.assert_trained_as_journalled(project)


def test_an_episode_that_loses_worker_after_worker_fails_and_the_job_goes_on(project):
    project.write("straggler.py", STRAGGLER.replace('not (here / "waiting").exists()', "True"))
    project.manifest(
        tasks=[
            project.task(
                environment={"python": "straggler.py:Straggler"}, rewards=[], data={"path": "train.jsonl", "limit": 4}
            )
        ],
        algorithm={"groupSize": 2, "groupsPerStep": 4, "maxStaleness": 0},
        training={"epochs": 1, "maxFailedFraction": 0.5},
        coordinator={"workers": 1},
    )
    project.patch = "from kuberl.runner import pool; pool.SUSPECT_LOSSES = 1"
    project.start()
    begun = project.folder / "begun"
    project.wait_for(lambda: begun.exists() and len(begun.read_text().split()) == 8)
    project.wait_for(
        lambda: re.search(r'open_episodes{phase="environment".*} 2.0', project.get("coordinator-0", "/metrics") or "")
    )
    project.freeze(workers(project)[0])
    project.wait_for(lambda: begun.read_text().split().count("3") == 4)
    os.kill(workers(project)[1], signal.SIGKILL)
    project.finish()
    log = project.log("coordinator-0")
    assert "worker 0 has frozen" in log and "worker 0 has died" in log
    failed = [row for row in project.journal()[1] if row["outcome"] == "failed"]
    assert [row["row"] for row in failed] == [3, 3] and "kills the episode worker process even alone" in failed[0][
        "error"
    ]
    assert json.loads(failed[0]["messages"])[0]["content"].startswith("question number 3")


def test_a_worker_that_never_starts_fails_the_job(project):
    project.manifest(coordinator={"workers": 1})
    project.patch = "from kuberl.runner import pool; pool.START_SECONDS = 0"
    assert "episode worker 0 was lost 6 times as it started" in project.train(status=1).stderr
