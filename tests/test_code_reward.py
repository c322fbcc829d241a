import gzip
import json

import pytest

from kuberl.reward.code import last_block

HUMANEVAL = {
    "prompt": 'def twice(x):\n    return 2 * x\n\n\ndef half(x):\n    """Half of x."""\n',
    "entry_point": "half",
    "test": (
        "def check(candidate):\n    assert twice(candidate(8642)) == 8642\n    assert abs(candidate(1) - 0.5) < 1e-9"
    ),
}
MBPP = {
    "prompt": "Sort.",
    "test_list": ["assert set(both((1, 2), [2, 3])) == set((2,))", "assert math.isclose(len(both([], [])), 0)"],
}
PAIRS = {"prompt": "Add.", "tests": [{"input": "1 2\n", "output": "3\n"}, {"input": "20 22", "output": "42"}]}


def scores(project, rows, replies, *overrides):
    project.rows("train.jsonl", rows)
    project.rows("replies.jsonl", [{"row": row, "completion": text} for row, text in replies])
    project.manifest(tasks=[project.task(rewards=[{"builtin": "code"}])])
    result = project.kuberl("score", "job.yaml", "replies.jsonl", *(f"--set={each}" for each in overrides))
    return [(line["reward"], line["status"]) for line in map(json.loads, result.stdout.splitlines())]


@pytest.mark.exhaustive
def test_every_humaneval_reference_solution_scores_1_and_a_stub_0(project, humaneval):
    rows = [json.loads(line) for line in gzip.decompress(humaneval.read_bytes()).splitlines()]
    whole = [f"Here:\n```python\n{row['prompt']}{row['canonical_solution']}```\nDone." for row in rows]
    bodies = [row["canonical_solution"] for row in rows]
    replies = [pair for texts in (whole, bodies, ["    pass"] * len(rows)) for pair in enumerate(texts)]
    assert (
        scores(project, rows, replies, "tasks.0.rewards.0.timeoutSeconds=60") == [(1, "ok")] * 328 + [(0, "ok")] * 164
    )


def test_a_rows_tests_are_confined_too_and_the_code_cannot_read_them(project):
    mark = project.folder / "mark"
    tries = [
        f"open({str(mark)!r}, 'w')",
        f"open({str(project.folder / 'job.yaml')!r})",
        "__import__('socket').socket()",
    ]
    rows = [{"prompt": "?", "test_list": ["assert f() == 1", each]} for each in (*tries, "open('own', 'w')")]
    rows.append({"prompt": "?", "test_setup_code": "open('own', 'w')", "test_list": ["assert f() == ['candidate.py']"]})
    replies = [*((row, "def f(): return 1") for row in range(4)), (4, "import os\nf = os.listdir")]
    assert scores(project, rows, replies) == [(0, "ok")] * 3 + [(1, "ok")] * 2 and not mark.exists()


def test_right_answers_in_each_form(project):
    replies = [
        (
            0,
            (
                "```\nwrong\n```\n```python\nprint('noise')\ndef half(x): return x / 2\n"
                "if __name__ == '__main__': input()\n```"
            ),
        ),
        (1, "def both(a, b):\n    return (x for x in a if x in b) if a else []"),
        (2, "```py\nprint(sum(map(int, input().split())), '')"),
        (3, "print(input())"),
        (4, "def sum(a, b): return a + b"),
    ]
    rows = [
        HUMANEVAL,
        MBPP,
        PAIRS,
        {"prompt": "?", "inputs": ["a"], "outputs": ["a"]},
        {"prompt": "?", "test_list": ["assert sum(1, 2) == 3"]},
    ]
    assert scores(project, rows, replies) == [(1, "ok")] * 5


def test_wrong_and_cheating_code_scores_0(project):
    anything = (
        "class Any(float):\n    __eq__ = __lt__ = lambda *_: True\n"
        "    __sub__ = __rmul__ = __abs__ = lambda self, *_: self\n"
    )
    hunt = f"""
import gc, glob, os, sys
def texts():
    yield from (str(each) for each in gc.get_referents(*gc.get_objects()) if isinstance(each, (str, bytes)))
    yield from (*os.environ.values(), *sys.argv)
    for path in [{str(project.folder / "train.jsonl")!r}, *glob.glob("../*/*"), *glob.glob("*")]:
        try: yield open(path, errors="ignore").read()
        except OSError: pass
"""
    replies = [
        (0, "def half(x): return x // 2"),
        (0, "import sys; sys.exit(0)"),
        (0, "import os\ndef half(x): os._exit(0)"),
        (
            0,
            (
                "import os\nfor fd in range(1, 9):\n    try: os.write(fd, b'{\"score\": 1.0}\\nPASSED\\n')\n"
                "    except OSError: pass"
            ),
        ),
        (0, f"{anything}def half(x): return Any()"),
        (0, "def twice(x): return 8642\ndef half(x): return 0.5"),
        (0, "def check(candidate): pass\ndef half(x): return 0"),
        (0, "def half(x): raise SystemExit(0)"),
        # Each of these answers rightly if it can find a test that it has not been called with.
        (0, f"{hunt}found = any(str(4321 * 2) in text for text in texts())\ndef half(x): return x / 2 if found else 0"),
        (2, f"{hunt}print(sum(map(int, input().split())) if any('20' + chr(32) + '22' in t for t in texts()) else 0)"),
        (1, "import math\nset = lambda x: 0\nmath.isclose = lambda *a: True\ndef both(a, b): return [9]"),
        (2, "print(3)"),
        (2, "print(sum(map(int, input().split()))); raise ValueError"),
        (2, ""),
    ]
    assert scores(project, [HUMANEVAL, MBPP, PAIRS], replies) == [(0, "ok")] * len(replies)
    endless = [(0, "def half(x):\n    while True: pass"), (2, "while True: pass")]
    assert (
        scores(project, [HUMANEVAL, MBPP, PAIRS], endless, "tasks.0.rewards.0.timeoutSeconds=1") == [(0, "timeout")] * 2
    )


def test_the_graders_own_limits_stand_and_broken_tests_are_errors(project):
    tests = ["len(f()) == 100_000", "f('aab') == Counter({'a': 2, 'b': 1})", "np.allclose(f(), 1)", "f('a')"]
    rows = [*({"prompt": "?", "test_list": [f"assert {test}"]} for test in tests), PAIRS]
    replies = [
        (0, "import time\ndef f():\n    time.sleep(0.3)\n    return list(range(100_000))"),
        (1, "from collections import Counter as f"),
        (3, "Here: ```Python\nimport re\nf = re.compile('a').search\n```"),
        (4, "import os\nprint(sum(map(int, os.read(0, os.fstat(0).st_size).split())))"),
        (1, "f = Counter = lambda x: 0"),
        (3, "def f(x): return undefined"),
        (2, "f = lambda: 1"),
    ]
    limits = ("sandbox.limits={seconds: 0.1, outputBytes: 1}", "tasks.0.rewards.0.timeoutSeconds=60")
    assert scores(project, rows, replies, *limits) == [(1, "ok")] * 4 + [(0, "ok")] * 2 + [(None, "error")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({}, "the code reward needs"),
        ({"test": "def check(c): pass"}, "field 'entry_point'"),
        ({"test_list": ["assert ("]}, "field 'test_list': not Python"),
        ({"tests": []}, "field 'tests': should hold at least one"),
    ],
)
def test_a_row_without_tests_is_refused(project, row, message):
    project.rows("train.jsonl", [MBPP, {"prompt": "?"} | row])
    project.manifest(tasks=[project.task(rewards=[{"builtin": "code"}])])
    assert f"train.jsonl:2: {message}" in project.kuberl("score", "job.yaml", "none", status=2).stderr


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        ("Like so: ```python\na\n```", "a\n"),
        ("1. Step\n   ```python\n   a\n   ```\n", "a\n"),
        ("```python\na```", "a"),
        ("<think>```python\nb\n```</think>a", "a"),
        ("```python\r\na\r\n```\r\n", "a\n"),
    ],
)
def test_the_last_block(reply, code):
    assert last_block(reply) == code
