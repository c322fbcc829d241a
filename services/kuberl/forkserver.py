"""Child processes for a process that has threads, and so may not fork."""

import multiprocessing
import multiprocessing.forkserver
import os
from multiprocessing.context import ForkServerContext


def context(module: str) -> ForkServerContext:
    """Children are forked from a fresh process that has imported `module`, and share that import."""
    found = multiprocessing.get_context("forkserver")
    found.set_forkserver_preload([module])
    before = os.environ.get("PYTHONSAFEPATH", "")
    os.environ["PYTHONSAFEPATH"] = "1"  # or a random.py in the working folder would shadow Python's
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        os.environ["PYTHONSAFEPATH"] = before
    return found
