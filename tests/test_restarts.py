"""The restart policy, and the flags and exits that feed it."""

import argparse
import dataclasses
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kuberl import restarts
from kuberl.launch import pod
from kuberl.restarts import Exit
from kuberl.spec.flags import ServeFlags

GLOO = Exit("gloo", 3, "RuntimeError: [gloo/transport/tcp/pair.cc] Connection closed by peer", seconds_ago=2)
KILLED = Exit("killed", -9)
# The exits, the members still running and the crashes so far; then the action, who is blamed and the new count.
CASES = {
    "nothing has ended": ([], 1, 0, None),
    "a crash": ([KILLED], 0, 0, ("restart", "killed", 1)),
    "a freeze": ([Exit("frozen")], 0, 1, ("restart", "frozen", 2)),
    "one crash too many": ([KILLED], 0, 2, ("give up", "killed", 3)),
    "an eviction is no crash": ([Exit("gone", disrupted=True)], 0, 2, ("restart", "gone", 2)),
    "bad input": ([KILLED, Exit("input", 2, "no such file")], 0, 0, ("fail", "input", 0)),
    "Python's own status 1": ([Exit("python", 1)], 0, 0, ("restart", "python", 1)),
    "an error before it was ready": ([Exit("new", 3, "oops", was_ready=False)], 0, 0, ("fail to start", "new", 1)),
    "a kill before it was ready": ([Exit("new", -9, was_ready=False)], 0, 0, ("restart", "new", 1)),
    "a broken collective waits for its cause": ([GLOO], 1, 0, None),
    "but not for long": ([dataclasses.replace(GLOO, seconds_ago=5)], 1, 0, ("restart", "gloo", 1)),
    "an error that only says store is its own cause": ([GLOO, Exit("s", 3, "object store")], 1, 0, ("restart", "s", 1)),
    "and is not blamed": ([GLOO, KILLED], 1, 0, ("restart", "killed", 1)),
    "nor is a crash beside an eviction": ([KILLED, Exit("gone", disrupted=True)], 0, 0, ("restart", "gone", 0)),
    "the first of two": ([KILLED, Exit("first", 3, "oops", seconds_ago=1)], 0, 0, ("restart", "first", 1)),
    "a kill before an error at the same time": ([Exit("error", 3, "oops"), KILLED], 0, 0, ("restart", "killed", 1)),
}


@pytest.mark.parametrize(("exits", "running", "crashes", "expected"), CASES.values(), ids=CASES)
def test_judge(exits, running, crashes, expected):
    verdict = restarts.judge(exits, running, crashes, most_crashes=2)
    assert (verdict and (verdict.action, verdict.blamed.name, verdict.crashes)) == expected


def test_a_pod_ends_with_the_status_and_message_of_the_rank_that_is_to_blame(tmp_path):
    def rank(seconds, status, message):
        code = f"import sys, time; time.sleep({seconds}); open(sys.argv[1], 'w').write({message!r}); sys.exit({status})"
        return tmp_path / str(status), subprocess.Popen([sys.executable, "-c", code, tmp_path / str(status)])

    handler = signal.getsignal(signal.SIGTERM)
    try:
        assert pod._blamed_exit(dict([rank(0, 3, GLOO.message), rank(0.3, 2, "bad row")])) == (2, "bad row")
    finally:
        signal.signal(signal.SIGTERM, handler)


def test_flags_are_parsed_as_they_were_built():
    flags = ServeFlags("coordinator", identity=Path("keys"), sandbox=["a:1", "b:2"], port=1, dir="-a b", pod=True)
    ServeFlags.add_to(parser := argparse.ArgumentParser())
    assert ServeFlags.parsed(parser.parse_args(flags.arguments()[1:])) == flags
