"""What is asked of Slurm, and where replicas go. tests/launchers runs the real thing."""

import random
from pathlib import Path

import pytest

from kuberl.errors import InputError
from kuberl.launch import allocation, shipping
from kuberl.launch.allocation import NodeKind
from kuberl.launch.keeper import Keeper
from kuberl.launch.launcher import Replica, replicas_of

NODE = NodeKind(gpus=8, cpus=96, mebibytes=800_000)
WHOLE = "--exclusive --mem=0"


@pytest.mark.parametrize(
    ("settings", "flags", "asked"),
    [
        (
            "trainer.gpus=8 trainer.replicas=2 rollout.gpus=2 rollout.replicas=4",
            "",
            f"--nodes=3 --gpus-per-node=8 {WHOLE}",
        ),
        ("trainer.gpus=1 rollout.gpus=1", "", "--nodes=1 --gpus-per-node=2 --cpus-per-task=24 --mem=200000"),
        (
            "trainer.gpus=6 rollout.gpus=1 rollout.replicas=4",
            "--mem-per-gpu=9G",
            "--nodes=2 --gpus-per-node=6 --cpus-per-task=72",
        ),
        (
            "trainer.gpus=8 rollout.gpus=2 rollout.replicas=4 rollout.colocate=true",
            "",
            f"--nodes=1 --gpus-per-node=8 {WHOLE}",
        ),
        ("trainer.gpus=4 rollout.gpus=4", "--gres=gpu:h100:4 -c 8 --mem 1G", "--nodes=2"),
        ("trainer.gpus=4 rollout.gpus=4", "-N2 -c8 --mem=1G", "--gpus-per-node=4"),
        ("trainer.gpus=1 rollout.gpus=1", "--gpus=4", "--nodes=1 --cpus-per-task=48 --mem=400000"),
        ("trainer.gpus=1 rollout.gpus=1", "--exclusive -t 5", "--nodes=1 --gpus-per-node=2 --mem=0"),
        ("trainer.replicas=3", "-p cpu", f"--nodes=3 {WHOLE}"),
    ],
)
def test_the_allocation_follows_from_the_roles(project, settings, flags, asked):
    project.manifest(**{role: {} for role in ("trainer", "rollout")})
    found = allocation.sbatch_flags(replicas_of(project.job(*settings.split()).spec), NODE, flags.split())
    assert " ".join(found[1:-3]) == asked


@pytest.mark.parametrize(
    ("gres", "count"), [("(null)", 0), ("gpu:8(S:0-1)", 8), ("gpu:a:2(IDX:0,2),nic:1,gpu:b:1", 3), ("gres/gpu:4", 4)]
)
def test_gpus_are_counted_as_slurm_writes_them(gres, count):
    assert allocation.gpus_in(gres) == count


@pytest.mark.parametrize(("flag", "message"), [("-N1", "need 2 nodes of 8 GPUs"), ("--gpus=15", "need 16")])
def test_flags_that_ask_for_too_little_are_refused(project, flag, message):
    with pytest.raises(InputError, match=message):
        allocation.sbatch_flags(replicas_of(project.job("trainer.gpus=8", "rollout.gpus=8").spec), NODE, [flag])


def test_a_keeper_removes_what_a_killed_one_left_and_not_a_live_ones(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (left := tmp_path / "kuberl-keeper-killed").mkdir()
    (left / "lock").touch()
    live = [Keeper("127.0.0.1", None, 0, 0) for _ in range(2)]
    assert len(list(tmp_path.iterdir())) == 2 and not left.exists()
    for keeper in live:
        keeper.close()
    assert not list(tmp_path.iterdir())


def test_no_gpu_is_given_twice_however_replicas_come_and_go():
    draw, nodes, seats, refused = random.Random(0), {"a": 8, "b": 8, "c": 4}, {}, 0
    for index in range(500):
        replica = Replica("rollout", index, draw.choice([0, 1, 2, 4, 8]), ())
        if (placed := allocation.place([replica], nodes, seats)) is None:
            refused += 1
            for node, count in nodes.items():
                assert count - sum(len(seat.gpus) for seat in seats.values() if seat.node == node) < replica.gpus
            del seats[draw.choice(list(seats))]
        seats |= placed or {}
        given = [(seat.node, gpu) for seat in seats.values() for gpu in seat.gpus]
        assert len(set(given)) == len(given) == sum(each.gpus for each in seats)
    assert 0 < refused < 500


def test_only_what_is_in_the_manifests_folder_is_sent(project, monkeypatch):
    project.write("rewards.py", "import helper")
    project.write("helper.py", "#" * 5000)
    project.write("unused.py", "")
    shipment = shipping.Shipment(project.job().spec, project.folder)
    assert sorted(shipment.contents()) == ["helper.py", "rewards.py", "train.jsonl"]
    assert list(map(Path, shipment.elsewhere)) == [project.model]
    monkeypatch.setattr(shipping, "MAX_BYTES", 5000)
    with pytest.raises(InputError, match=r"helper\.py: it is the largest"):
        shipment.contents()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run job.yaml --launcher slurm", "this is not inside an allocation"),
        ("submit job.yaml --dir elsewhere", "--dir: it is for --launcher slurm"),
        ("submit job.yaml -- --time 5", "--time: it is for --launcher slurm"),
        ("submit job.yaml --launcher slurm -n research", "--namespace: it is for Kubernetes"),
    ],
)
def test_a_flag_of_another_launcher_is_refused(project, command, message):
    project.patch = "import os; os.environ.pop('SLURM_JOB_ID', None)"
    assert message in project.kuberl(*command.split(), status=2).stderr
