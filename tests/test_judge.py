import asyncio
import time

import pytest
from aiohttp import web

from kuberl.errors import InputError
from kuberl.reward import judge
from kuberl.reward.scorer import Scorer
from kuberl.v1.reward_pb2 import Verdict


@pytest.fixture
async def ask(project, monkeypatch):
    """Scores replies with a judge whose answers `answer` gives."""
    state = {}

    async def handle(request):
        assert request.headers["Authorization"] == "Bearer k"
        body = await request.json()
        said = await state["answer"](body)
        return (
            said if isinstance(said, web.Response) else web.json_response({"choices": [{"message": {"content": said}}]})
        )

    app = web.Application()
    app.router.add_post("/v1/chat/completions", handle)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    monkeypatch.setenv("JUDGE_KEY", "k")
    monkeypatch.setattr(judge.random, "uniform", lambda *_: 0)
    settings = {
        "url": f"http://127.0.0.1:{runner.addresses[0][1]}/v1",
        "model": "j",
        "apiKeyEnv": "JUDGE_KEY",
        "concurrency": 3,
    }
    settings["prompt"] = 'Is "{completion}" {answer}? Say {"score": N}'
    project.manifest(tasks=[project.task(rewards=[{"judge": settings, "args": {"temperature": 0}}])])

    async def ask(answer, *completions):
        state["answer"] = answer
        async with Scorer(project.job().spec, 1) as scorer:
            return await asyncio.gather(
                *(scorer.score("letters", False, {"completion": c, "answer": 7}) for c in completions)
            )

    yield ask
    await runner.cleanup()


async def test_concurrency_is_bounded_and_a_reply_stays_text(ask):
    open_now, most, full, bodies = 0, 0, asyncio.Event(), []

    async def answer(body):
        nonlocal open_now, most
        bodies.append(body)
        most = max(most, open_now := open_now + 1)
        if open_now == 3:
            full.set()
        await full.wait()
        await asyncio.sleep(0.05)
        open_now -= 1
        return "2 is not 7. Score: 0.5"

    assert [verdict.reward for verdict in await ask(answer, *["{answer} \\1"] * 12)] == [0.5] * 12 and most == 3
    asked = {"role": "user", "content": 'Is "{answer} \\1" 7? Say {"score": N}'}
    assert bodies[0] == {"model": "j", "temperature": 0, "messages": [asked]}


async def test_retry_after_is_honoured(ask):
    times = []

    async def answer(_):
        times.append(time.monotonic())
        return [web.Response(status=429, headers={"Retry-After": "1"}), web.Response(status=503), "Hm.", "1"][
            len(times) - 1
        ]

    (verdict,) = await ask(answer, "a")
    assert (verdict.status, verdict.reward) == (Verdict.OK, 1) and times[1] - times[0] >= 1


@pytest.mark.parametrize(
    ("status", "headers", "calls"), [(401, {}, 1), (429, {"Retry-After": "9999"}, 1), (500, {}, 6)]
)
async def test_a_judges_failure_is_an_error_and_never_0(ask, status, headers, calls):
    seen = []

    async def answer(body):
        seen.append(body)
        return web.Response(status=status, headers=headers, text="no")

    (verdict,) = await ask(answer, "a")
    assert verdict.status == Verdict.ERROR and f"HTTP {status}" in verdict.error and len(seen) == calls


async def test_a_missing_key_is_refused(ask, project, monkeypatch):
    monkeypatch.delenv("JUDGE_KEY")
    with pytest.raises(InputError, match="apiKeyEnv: the variable JUDGE_KEY is not set"):
        judge.check_keys(project.job().spec)


def test_reading_a_score_and_a_date():
    replies = ['{"score": 0.25}', "**Score:** 7/10", "[[3]]", "Score: .5", "score 1, final score is -2"]
    replies += ["7/10", "I can't grade GPT-4 output.", "<think>Score: 1250", "Score: N/A (see rule 3)"]
    assert list(map(judge.score_in, replies)) == [0.25, 7, 3, 0.5, -2, None, None, None, None]
    assert [judge.retry_after(text, 0) for text in ("Thu, 01 Jan 1970 00:00:30 GMT", "soon", None)] == [30, None, None]
