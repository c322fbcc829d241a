"""Sequences that begin alike, as trees in which each common prefix is computed once.

The sequences are in an order that puts those with common prefixes side by side. `shared[i]` is how many tokens
sequence i takes from the one before it, and that says all about the trees.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kuberl.models.attention import PrefixGroup

# Fewer common tokens than this past a prompt are not worth a kernel call of their own.
SHORTEST_BRANCH = 16
# Small parts balance better, so different prompts are joined only to save this share of the smaller side.
_LEAST_SAVING = 1 / 8


class Member(NamedTuple):
    length: int  # of its inputs
    prompt: int
    trained: int
    shared: int


class Part(NamedTuple):
    """Members that go into a micro-batch together, as one tree."""

    start: int
    stop: int
    cost: int  # in tokens, or more if they make too many keys


def common_prefix(first: NDArray[np.int32], second: NDArray[np.int32], prompt: int) -> int:
    """How many tokens they are to share. `prompt` is the shorter of their prompts."""
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    common = int(differing[0]) if len(differing) else length
    return common if common >= prompt + SHORTEST_BRANCH else min(common, prompt)


def parts(members: Sequence[Member], limit: float, keys_per_token: float) -> list[Part]:
    """Each within `limit`, unless it is one member. Those that share the most are joined first."""
    # A token that several samples are trained on still has an output for each.
    tokens = [0, *itertools.accumulate(max(each.length - each.shared, each.trained - 1) for each in members)]
    # Flash attention gives each branch a copy of all keys before it.
    forks = [0, *(b.shared * (b.shared != a.shared) for a, b in itertools.pairwise(members))]
    keys = [0, *itertools.accumulate(each.length + fork for each, fork in zip(members, forks, strict=True))]

    def cost(start: int, stop: int) -> int:
        own_tokens = members[start].length + tokens[stop] - tokens[start + 1]
        own_keys = members[start].length + keys[stop] - keys[start + 1]
        if stop > start + 1 and not forks[start + 1]:
            own_keys += members[start + 1].shared
        return max(own_tokens, math.ceil(own_keys / keys_per_token))

    stop_of = {index: index + 1 for index in range(len(members))}
    start_of = {index + 1: index for index in range(len(members))}
    for joint in sorted(range(1, len(members)), key=lambda index: -members[index].shared):
        start, stop, shared = start_of[joint], stop_of[joint], members[joint].shared
        is_whole_prompt = shared >= min(members[joint - 1].prompt, members[joint].prompt)
        pays = is_whole_prompt or shared >= _LEAST_SAVING * min(cost(start, joint), cost(joint, stop))
        if pays and cost(start, stop) <= limit:
            del stop_of[joint], start_of[joint]
            stop_of[start], start_of[stop] = stop, start
    return [Part(start, stop, cost(start, stop)) for start, stop in sorted(stop_of.items())]


def group_of(lengths: Sequence[int], shared: Sequence[int]) -> PrefixGroup:
    """The tree whose tokens are each sequence's own, end to end. `shared` begins with 0, and has no other."""
    cuts = [{length} for length in lengths]  # where each sequence's own tokens are branched from, and their end
    sources = [0]  # the sequence among whose own tokens each one branches off
    path = [0]
    for index in range(1, len(lengths)):
        while shared[path[-1]] >= shared[index]:
            path.pop()
        sources.append(path[-1])
        cuts[path[-1]].add(shared[index])
        path.append(index)
    sizes: list[int] = []
    parents: list[int] = []
    ending: dict[tuple[int, int], int] = {}  # the segment of a sequence that ends at a position
    for index, start in enumerate(shared):
        parent = ending.get((sources[index], start), 0)
        for end in sorted(cuts[index] - {start}):
            sizes.append(end - start)
            parents.append(parent)
            parent = ending[index, end] = len(sizes) - 1
            start = end
    return PrefixGroup(sizes[0], tuple(sizes[1:]), tuple(parents[1:]))
