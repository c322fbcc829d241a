import asyncio
import json

import psutil
import pytest

from kuberl import conventions
from kuberl.data.rows import read_rows
from kuberl.errors import InputError
from kuberl.reward import graders, pool
from kuberl.reward.scorer import Scorer
from kuberl.usercode import UserFunction
from kuberl.v1.reward_pb2 import Verdict
from tests.support.jobs import alive, until


@pytest.mark.parametrize(
    ("label", "right", "wrong"),
    [
        (
            "So 3 + 4 = 7.\n#### 2,125",
            ["2125", "It costs $2,125.", "\\boxed{2125}", "7 then\n#### 2125"],
            ["125", "7", ""],
        ),
        ("6", ["6", "The answer is 6.", "6.0"], ["5", "66", "-6"]),
        (-3, ["-3", "$-3$"], ["3"]),
        (0, ["0"], ["", "none"]),
        (0.5, ["1/2", "$\\frac{1}{2}$"], ["5"]),
        (1e-7, ["0.0000001"], ["0", "0.0000002"]),
        ("1e3", ["1000"], ["1", "3"]),
        (10**20 + 1, [str(10**20 + 1)], [str(10**20)]),
        ("\\frac{\\sqrt{2}}{2}", ["\\boxed{\\frac{1}{\\sqrt{2}}}"], ["\\boxed{\\sqrt{2}}", "2"]),
        ("$x^2 + 1$", ["so $1 + x^2$"], ["$x^2$"]),
        ("Thus it is $\\boxed{12}$ in 3 days.", ["12"], ["3"]),
        (
            15,
            ["<think>It could be \\boxed{12}. No, 3 short.</think> Answer: 15"],
            ["<think>\\boxed{15}</think> Answer: 12", "<think>It is \\boxed{15}"],
        ),
        (
            9,
            [
                "I get \\boxed{8}. Hmm, no: it is \\boxed{9}",
                "$\\boxed{8}$, wait, $\\boxed{9}$",
                "#### 8\nNo: \\boxed{9}",
            ],
            ["\\boxed{9}. No: \\boxed{8}", "\\boxed{8} or \\boxed{9}", "\\boxed{8}, \\boxed{9}", "\\boxed{9}\n#### 8"],
        ),
        ("1, 2", ["\\boxed{1} and \\boxed{2}", "One is \\boxed{2}. And, at last, \\boxed{1}."], ["\\boxed{2}"]),
        (
            "\\frac{1}{3^{40}}",
            ["\\boxed{3^{-40}}", "\\boxed{\\frac{3}{3^{41}}}"],
            ["\\boxed{\\frac{1}{3^{41}}}", "\\boxed{0}", "\\boxed{0.0}", "\\boxed{0.0000001}"],
        ),
        ("(1, 2^{-70}x)", ["\\boxed{(1, \\frac{x}{2^{70}})}"], ["\\boxed{(1, 2^{-71}x)}"]),
        ("1.5 \\times 10^{-20}", ["\\boxed{15 \\times 10^{-21}}"], ["\\boxed{2.5 \\times 10^{-20}}"]),
        ("\\frac{1}{3000}", ["0.000333"], ["0.000334"]),
        ("\\sqrt{2} + \\sqrt{3}", ["\\boxed{\\sqrt{5 + 2\\sqrt{6}}}"], ["\\boxed{\\sqrt{5}}"]),
        (
            9,
            [
                "I get \\boxed{8}, but that is a mistake, it should be \\boxed{9}",
                "So \\boxed{9}. Let me check: \\boxed{",
                "It is \\boxed{9}. It is not $\\boxed{8}$. I put it in \\boxed{}.",
            ],
            ["Maybe \\boxed{7}. Or \\boxed{8}. Or \\boxed{9}.", "It is \\boxed{8}. It is not \\boxed{9}."],
        ),
        ("(2, 3)", ["x is \\boxed{2}. y is \\boxed{3}."], ["I get \\boxed{2}. No, it is \\boxed{3}."]),
        ("1.6 \\times 10^{-19}", ["\\boxed{1.6 \\cdot 10^{-19}}"], ["\\boxed{-1.6 \\times 10^{-19}}"]),
        ("\\frac{1}{2024!}", ["\\boxed{\\frac{1}{2024 \\cdot 2023!}}"], ["\\boxed{\\frac{1}{2023!}}"]),
        *(
            (label, ["\\boxed{\\frac12}"], ["2"])
            for label in ('["\\frac{1}{2}"]', '["\\\\frac{1}{2}"]', ["\\frac{1}{2}"])
        ),
        ("0", ["0.0"], ["0.0000001"]),
        *((label, ["\\boxed{7}", "3"], ["5", "\\boxed{[3, 7]}"]) for label in ('["3", "7"]', "['3', '7']", ["3", "7"])),
        ("[3, 7]", ["\\boxed{[3, 7]}"], ["\\boxed{7}", "\\boxed{3}"]),
    ],
)
def test_math(label, right, wrong):
    assert [graders.math(reply, label) for reply in right + wrong] == [1] * len(right) + [0] * len(wrong)


def test_every_gsm8k_test_solution_passes_and_one_off_fails(gsm8k):
    for line in (gsm8k / "test.jsonl").read_text().splitlines():
        solution = json.loads(line)["answer"]
        wrong = int(solution.rpartition("####")[2].replace(",", "")) + 1
        assert (graders.math(solution, solution), graders.math(f"It is {wrong}.", solution)) == (1, 0), solution


def test_exact_and_regex():
    assert [graders.exact("b", label) for label in (["a", "b"], ["a"], '["a", "b"]')] == [1, 0, 0]
    assert [graders.exact(*case) for case in [(" 4\n", 4), ("4", 4.0), ("4.", 4), ("Yes", "yes")]] == [1, 1, 0, 0]
    assert [graders.regex(reply, None, "^<a>.*</a>$") for reply in ("<a>x</a>", "x")] == [1, 0]
    assert [graders.regex(reply, 4, r"A: (?P<answer>\d+)") for reply in ("A: 3, A: 4", "A: 4, A: 3", "4")] == [1, 0, 0]


FUNCTIONS = """
import asyncio, os, pathlib, subprocess, sys, time
import numpy

def act(completion):
    print("noise")
    return eval(completion)

async def own(row, prompt, messages, answer, completion, ending, scale):
    await asyncio.sleep(0)
    return {"score": scale, "turns": len(messages), "seen": [row["answer"], prompt, answer, completion, ending]}

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": 1, "seen": [data_source, solution_str, ground_truth, extra_info]}

def trl(completions, answer, **kwargs):
    assert (answer, kwargs["prompts"], kwargs["completion_ids"]) == ([0], ["question number 0"], [[7]])
    return [len(completion) for completion in completions]

def with_defaults(solution_str, data_source="mine", answer="####", score=1.0, method="strict", **kwargs):
    return {"score": score, "seen": [data_source, answer, method, kwargs]}

def verl_batch(data_sources, solution_strs, ground_truths, extra_infos, scale=3):
    return [scale for _ in zip(data_sources, solution_strs, ground_truths, extra_infos, strict=True)]

class Logs:
    async def __call__(self, completions, trainer_state, hint, log_extra=None, most=5, **kwargs):
        log_extra("reply", completions)
        kwargs["log_metric"]("step", trainer_state.global_step)
        return [most if each is None else None for each in hint]

logs = Logs()

def unknown(complation):
    return 0

def hang_with_child(path):
    pathlib.Path(path).write_text(str(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid))
    time.sleep(600)
"""


@pytest.fixture
def scoring(project):
    project.write("f.py", FUNCTIONS)

    def scoring(rewards):
        spec = project.job(f"tasks.0.rewards={rewards}", "tasks.0.prefill=So").spec
        task, scorer = spec.tasks[0], Scorer(spec, 2)
        row = next(read_rows(task, "", False, 0))
        return scorer, lambda reply: scorer.score(task.name, False, row.for_rewards(task, reply, [7], "stop"))

    return scoring


async def test_functions_get_the_names_that_they_declare(scoring):
    scorer, score = scoring(
        "[{python: 'f.py:own', args: {scale: 2}, weight: 0.5},"
        " {python: 'f.py:compute_score', name: verl}, {python: 'f.py:trl', weight: 0}]"
    )
    async with scorer:
        verdict = await score(" hi")
    assert (verdict.status, verdict.reward) == (Verdict.OK, 2), verdict.error
    assert verdict.scores == {"own": 2, "own/turns": 2, "verl": 1, "trl": 3}
    assert json.loads(verdict.details_json) == {
        "own/seen": [0, "question number 0", 0, " hi", "stop"],
        "verl/seen": ["letters", "So hi", 0, {}],
    }


async def test_verls_and_trls_functions_keep_their_own_parameters_and_defaults(scoring):
    scorer, score = scoring(
        "[{python: 'f.py:with_defaults', name: v, args: {method: flexible, other: 1}},"
        " {python: 'f.py:verl_batch'}, {python: 'f.py:logs'}]"
    )
    async with scorer:
        verdict = await score("hi")
    assert verdict.scores == {"v": 1, "verl_batch": 3, "logs": 5, "logs/step": 0}, verdict.error
    assert json.loads(verdict.details_json) == {
        "v/seen": ["mine", "####", "flexible", {"ground_truth": 0, "extra_info": {}, "other": 1}],
        "logs/reply": "hi",
    }


async def test_what_is_not_the_models_doing_is_an_error_and_never_a_score(scoring):
    scorer, score = scoring("[{python: 'f.py:act', timeoutSeconds: 60}]")
    errors = {
        "1 / 0": "ZeroDivisionError",
        "float('nan')": "returned nan",
        "'1'": "returned '1'",
        "None": "no reward applied",
        "{'a': 1}": "without 'score'",
        "sys.exit(0)": "SystemExit",
        "os._exit(7)": "ended with status 7",
    }
    async with scorer:
        for code, message in errors.items():
            verdict = await score(code)
            assert verdict.status in (Verdict.ERROR, Verdict.NONE_APPLIED) and message in verdict.error
            assert "usercode.py" not in verdict.error
        assert [(await score(code)).reward for code in ("True", "numpy.float32(0.5)", "numpy.bool_(1)")] == [1, 0.5, 1]


async def test_endless_gradings_score_zero_and_leave_the_pool_whole(scoring):
    scorer, score = scoring("[{builtin: math, timeoutSeconds: 2}]")
    before = set(psutil.Process().children())
    async with scorer:
        verdicts = await asyncio.gather(*(score("$9^{9^{9^{9}}}$") for _ in range(3)))
        assert [(verdict.status, verdict.reward) for verdict in verdicts] == [(Verdict.TIMEOUT, 0)] * 3
        assert [verdict.reward for verdict in await asyncio.gather(score("0"), score("0"))] == [1, 1]
    assert set(psutil.Process().children()) <= before


async def test_limits_on_memory_and_on_what_a_grading_starts(scoring, project, monkeypatch):
    monkeypatch.setattr(pool, "MEMORY_BYTES", 50 << 20)
    scorer, score = scoring("[{python: 'f.py:act', timeoutSeconds: 600}]")
    async with scorer:
        assert (await score("(b'x' * (200 << 20), time.sleep(600))")).status == Verdict.TIMEOUT
    scorer, score = scoring("[{python: 'f.py:act', timeoutSeconds: 2}]")
    async with scorer:
        assert (await score(f"hang_with_child({str(project.folder / 'pid')!r})")).status == Verdict.TIMEOUT
    until(lambda: not alive(int((project.folder / "pid").read_text())), 30)


async def test_a_parameter_that_nothing_supplies_is_refused_at_the_start(scoring):
    with pytest.raises(InputError, match=r"rewards.0: nothing supplies the parameter 'complation'.*'completion'"):
        await scoring("[{python: 'f.py:unknown'}]")[0].__aenter__()


def test_a_column_that_no_row_has_is_an_error_where_no_check_has_run(project):
    function = UserFunction(lambda completions, hint: [hint[0] is None], {})
    task = project.job().spec.tasks[0]
    episode = next(read_rows(task, "", False, 0)).for_rewards(task, "hi", [7], "stop")
    assert conventions.call(function, episode | {"columns": ["prompt", "hint"]}, "t", {})["score"] == 1
    assert "did you mean 'hints'" in conventions.call(function, episode | {"columns": ["hints"]}, "t", {})["error"]
