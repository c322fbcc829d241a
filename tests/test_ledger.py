import random

import pytest

from kuberl.coordinator.ledger import Ledger


def simulate(seed):
    """A random schedule of admissions, results, failures, steps and coordinator crashes."""
    draw = random.Random(seed)
    size, staleness, rows = draw.randint(1, 4), draw.randint(0, 3), draw.randint(1, 40)
    steps = draw.choice([-(-rows // size), draw.randint(1, 8)])
    failure_rate, crash_rate = draw.choice([0, 0.1, 0.6]), draw.choice([0, 0.03])
    settled, journalled, published, ledger = [], 0, 0, None
    for _ in range(20_000):
        if ledger is None or draw.random() < crash_rate:
            ledger = Ledger(size, staleness, journalled + 1, steps)
            ledger.publish(published)
            waiting, running, oldest, dropped = [row for row in range(rows) if row not in settled], [], {}, []
        if journalled == steps or not (waiting or len(ledger) or dropped):
            break
        while waiting and ledger.has_room():
            running.append(row := waiting.pop(0))
            oldest[row] = ledger.admit(row)
        if (batch := ledger.seal(data_ran_out=not waiting)) is not None:
            journalled += 1
            assert len(batch) == size or not (waiting or len(ledger))
            assert all(journalled - 1 - oldest[row] <= staleness for row in batch)
            settled, dropped = settled + batch + dropped, []
        elif published < journalled and (not running or draw.random() < 0.3):
            ledger.publish(published := draw.randint(published + 1, journalled))
        else:
            assert running, "stuck"
            # The oldest group is often the slowest.
            row = running.pop(draw.choice([-1, draw.randrange(len(running))]))
            if draw.random() < failure_rate:
                ledger.drop(row)
                dropped.append(row)
            else:
                ledger.finish(row)
    else:
        pytest.fail("never finished")
    assert len(settled) == len(set(settled))
    assert len(settled) == rows or (journalled == steps and steps * size < rows)


def test_never_too_stale_never_stuck_and_every_group_settled_once():
    for seed in range(3000):
        simulate(seed)


def test_the_trainer_waits_for_a_slow_group():
    ledger = Ledger(batch_size=1, max_staleness=1, next_step=1, last_step=9)
    assert not ledger.has_room()
    ledger.publish(0)
    for group in "ab":
        ledger.admit(group)
    assert not ledger.has_room()
    ledger.finish("b")
    assert ledger.seal(data_ran_out=False) == ["b"]
    ledger.publish(1)
    assert ledger.admit("c") == 1
    ledger.finish("c")
    assert ledger.seal(data_ran_out=False) is None
    ledger.finish("a")
    assert [ledger.seal(data_ran_out=False) for _ in range(3)] == [["a"], ["c"], None]
