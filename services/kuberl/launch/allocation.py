"""Which Slurm nodes a job's replicas go on, and what to ask of `sbatch`. No I/O here."""

import argparse
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kuberl.errors import InputError
from kuberl.launch.launcher import Replica

# How long before the time limit the launcher is told to save.
NOTICE_SECONDS = 300


@dataclass(frozen=True)
class Seat:
    node: str
    gpus: tuple[int, ...]  # places among the job's on that node


@dataclass(frozen=True, order=True)
class NodeKind:
    gpus: int
    cpus: int
    mebibytes: int


def place(
    replicas: Sequence[Replica], nodes: Mapping[str, int], taken: Mapping[Replica, Seat]
) -> dict[Replica, Seat] | None:
    """Seats for `replicas` on nodes with so many GPUs, or None if they do not fit beside those `taken`.

    Replicas with GPUs are packed, the largest first. The others are spread, each role over all nodes.
    """
    seats = dict(taken)
    for replica in sorted(replicas, key=lambda each: -each.gpus):
        free = {node: list(range(gpus)) for node, gpus in nodes.items()}
        load = {node: [0, 0] for node in nodes}
        for other, seat in seats.items():
            free[seat.node] = [gpu for gpu in free[seat.node] if gpu not in seat.gpus]
            load[seat.node][0] += other.role == replica.role
            load[seat.node][1] += 1
        if not (roomy := [node for node in nodes if len(free[node]) >= replica.gpus]):
            return None
        node = min(roomy, key=lambda each: [len(free[each])] if replica.gpus else load[each])
        seats[replica] = Seat(node, tuple(free[node][: replica.gpus]))
    return {replica: seats[replica] for replica in replicas}


def gpus_in(gres: str) -> int:
    """As in gpu:8, gpu:h100:8(S:0-1), or several of these."""
    parts = (part.split(":") for part in re.sub(r"\(.*?\)", "", gres).split(","))
    return sum(int(part[-1]) if part[-1].isdigit() else 1 for part in parts if part[0] in ("gpu", "gres/gpu"))


def given(flags: Sequence[str]) -> argparse.Namespace:
    """Those of the user's sbatch flags that bear on ours."""
    parser = argparse.ArgumentParser(prog="sbatch", add_help=False, allow_abbrev=False)
    parser.add_argument("-p", "--partition")
    parser.add_argument("-N", "--nodes")
    parser.add_argument("--gres", default="")
    parser.add_argument("--gpus-per-node")
    parser.add_argument("-G", "--gpus")
    parser.add_argument("-c", "--cpus-per-task", "--cpus-per-gpu", dest="cpus")
    parser.add_argument("--mem", "--mem-per-cpu", "--mem-per-gpu")
    parser.add_argument("--exclusive", nargs="?", const=True)
    return parser.parse_known_args(flags)[0]


def sbatch_flags(replicas: Sequence[Replica], kind: NodeKind, flags: Sequence[str]) -> list[str]:
    """The fewest nodes of this kind that hold the replicas, and of each the share that goes with its GPUs.

    What the user's `flags` set is left to them.
    """
    theirs = given(flags)
    asked = gpus_in(f"gpu:{theirs.gpus_per_node}" if theirs.gpus_per_node else theirs.gres)
    largest = max(replicas, key=lambda each: each.gpus)
    if largest.gpus > (asked or kind.gpus):
        raise InputError(
            f"spec.{largest.role}.gpus: a replica needs {largest.gpus} GPUs on one node, and these nodes have "
            f"{asked or kind.gpus}; choose another --partition, or ask for fewer"
        )

    def fit(nodes: int, gpus: int) -> bool:
        return place(replicas, {str(node): gpus for node in range(nodes)}, {}) is not None

    if largest.gpus:
        each = asked or kind.gpus
        nodes = next(count for count in range(1, len(replicas) + 1) if fit(count, each))
        if (theirs.nodes or "").isdigit():
            if int(theirs.nodes) < nodes:
                raise InputError(f"--nodes {theirs.nodes}: the job's replicas need {nodes} nodes of {each} GPUs")
            nodes = int(theirs.nodes)
        gpus = asked or next(count for count in range(1, each + 1) if fit(nodes, count))
    else:
        nodes, gpus = sum(each.role == "trainer" for each in replicas), asked
    if theirs.gpus:
        in_all, needed = gpus_in(f"gpu:{theirs.gpus}"), sum(each.gpus for each in replicas)
        if in_all < needed:
            raise InputError(f"--gpus {theirs.gpus}: the job's replicas need {needed}")
        gpus = math.ceil(in_all / nodes)
    ours = ["--ntasks-per-node=1", *([] if theirs.nodes else [f"--nodes={nodes}"])]
    if gpus and not (asked or theirs.gpus):
        ours.append(f"--gpus-per-node={gpus}")
    whole = theirs.exclusive or not 0 < gpus < kind.gpus
    if not (theirs.cpus or theirs.exclusive):
        ours.append("--exclusive" if whole else f"--cpus-per-task={max(kind.cpus * gpus // kind.gpus, 1)}")
    if not theirs.mem:
        ours.append(f"--mem={0 if whole else kind.mebibytes * gpus // kind.gpus}")
    return [*ours, "--requeue", f"--signal=B:USR1@{NOTICE_SECONDS}", "--open-mode=append"]
