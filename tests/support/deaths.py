"""The start of a patch under which a process dies once at a chosen moment."""

DIE_IN = """
import os

def die_in(moment, owner, name, when):
    real, calls = getattr(owner, name), []

    def dying(*args, **options):
        calls.append(None)
        if when(len(calls), *args) and not os.path.exists(marker := f"died-{moment}"):
            open(marker, "x").close()
            os.kill(os.getpid(), 9)
        return real(*args, **options)

    setattr(owner, name, dying)

def died(moment):
    return os.path.exists(f"died-{moment}")
"""
