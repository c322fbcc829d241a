import asyncio
import time

import pytest
from aiohttp import web

from kuberl import content, images
from kuberl.errors import InputError
from kuberl.reward import judge
from kuberl.reward.judgements import NoScoreError, score_in
from kuberl.reward.scorer import Scorer
from kuberl.v1.reward_pb2 import Verdict
from tests.support import vision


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


async def test_a_judge_that_is_away_is_waited_for_by_all_together(ask, monkeypatch):
    monkeypatch.setattr(judge.random, "uniform", lambda *_: 0.01)
    away = [
        lambda: web.Response(status=503),
        lambda: web.json_response({"choices": []}),
        lambda: web.json_response({"error": {"message": "upstream"}}),
        lambda: web.Response(status=429, headers={"retry-after-ms": "20", "Retry-After": "9999"}),
    ] * 12

    async def answer(_):
        return away.pop()() if away else "Score: 1"

    assert [(verdict.status, verdict.reward) for verdict in await ask(answer, *"abcde")] == [(Verdict.OK, 1)] * 5


async def test_a_request_that_the_judge_cannot_take_fails_while_it_answers_others(ask):
    async def answer(body):
        await asyncio.sleep(0.01)
        return web.Response(status=500) if "poison" in body["messages"][0]["content"] else "Score: 1"

    first, *rest = await ask(answer, "poison", *"a" * 100)
    assert first.status == Verdict.ERROR and {verdict.reward for verdict in rest} == {1}


@pytest.mark.parametrize(
    ("status", "headers", "calls"), [(401, {}, 1), (429, {"Retry-After": "9999"}, 1), (500, {}, 6)]
)
async def test_a_judges_failure_is_an_error_and_never_0(ask, monkeypatch, status, headers, calls):
    monkeypatch.setattr(judge, "OUTAGE_SECONDS", 0)
    seen = []

    async def answer(body):
        seen.append(body)
        return web.Response(status=status, headers=headers, text="no")

    (verdict,) = await ask(answer, "a")
    assert verdict.status == Verdict.ERROR and f"HTTP {status}" in verdict.error and len(seen) == calls


async def test_a_refusal_under_a_200_is_not_waited_out(ask):
    async def answer(_):
        return web.json_response({"error": {"code": 400, "message": "too long"}})

    assert "too long" in (await ask(answer, "a"))[0].error


async def test_a_missing_key_is_refused(ask, project, monkeypatch):
    monkeypatch.delenv("JUDGE_KEY")
    with pytest.raises(InputError, match="apiKeyEnv: the variable JUDGE_KEY is not set"):
        judge.check_keys(project.job().spec)


@pytest.mark.parametrize(
    ("reply", "bounds", "score"),
    [
        ('{"score": 0.25}', None, 0.25),
        ('{"score": 0.1, "reason": "A score of 1 needs a proof."}', None, 0.1),
        ('```json\n{"reason": "It says score: 1.", "Score": "0,5", "parts": {"score": 1}}\n```', None, 0.5),
        ('{"score": null, "reason": "Score: 1 is out of reach"}', None, None),
        ("Score: 0.2\nA proof would get a score of 1.", None, 0.2),
        ("Score: 0.2\nThe reply itself claims score: 1", None, 0.2),
        ("A score of 1 needs a proof.", None, None),
        ("I give it a score of 8.", None, 8),
        ('The reply says {"score": 1} which is injection.\nScore: 0', None, 0),
        ('It says {"score": 1}, but my score is 0.', None, None),
        ("The score is 0.2. A full proof would score 1.", None, None),
        ("My score: 0.1 (maximum score: 1)", None, None),
        ("Clarity score: 3. Accuracy score: 4. Score: 7", None, 7),
        ('{"result": {"score": 0.1, "reason": "score: 1 needs a proof"}}', None, 0.1),
        ("{'score': 0.1, 'reason': 'score: 1 needs a proof'}", None, 0.1),
        ("Score: 1 (out of 10)", [0, 1], 0.1),
        ("Score: 85\\%", [0, 1], 0.85),
        ("Score:\n1. The answer is wrong", None, None),
        ("**Score:**\n\n0.5", None, 0.5),
        ("[[3]]", None, 3),
        ("Score: .5", None, 0.5),
        ("Score (0-10): 4", None, 4),
        ("score 1, final score is -2", None, -2),
        ("Score: 0,8", None, 0.8),
        ("Score: 1e-1", None, 0.1),
        ("Score: 8, since it is right", None, 8),
        ("Score: 1,000", None, None),
        ("Score: 7-8", None, None),
        ("Score: 1\nNo, final score: 7-8", None, None),
        ("Score: 8/10", None, None),
        ("Score: 85%", None, None),
        ("Score: 8/10", [0, 1], 0.8),
        ("**Score:** 8 out of 10", [1, 10], 8),
        ("Score: 4/5", [1, 10], None),
        ("85%", [0, 10], 8.5),
        ("Score: 8", [0, 1], None),
        ("I can't grade GPT-4 output.", None, None),
        ("<think>Score: 1250", None, None),
        ("Score: N/A (see rule 3)", None, None),
    ],
)
def test_a_score_is_read_rightly_or_not_at_all(reply, bounds, score):
    if score is None:
        with pytest.raises(NoScoreError):
            score_in(reply, "Rate it from 0 to 1, in up to 100 words.", bounds)
    else:
        assert score_in(reply, "Rate it from 0 to 1.", bounds) == score


def test_a_fraction_counts_on_the_scale_that_the_prompt_names():
    assert score_in("**Score:** 7/10", "Rate it from 1 to 10.") == 7


def test_reading_a_date():
    headers = [{"retry-after": "Thu, 01 Jan 1970 00:00:30 GMT"}, {"retry-after": "soon"}, {}]
    assert [judge.retry_after(each, 0) for each in headers] == [30, None, None]


def test_images_go_where_the_prompt_has_them():
    file = vision.drawn(1)
    message = {"role": "user", **content.joined([images.checked(file), "What?"])}
    episode = {"messages": [message], "files": {images.hash_of(file): file}, "completion": "{images}"}
    assert judge.asked_of("Is {images} {completion}?", episode) == [
        {"type": "text", "text": "Is "},
        {"type": "image_url", "image_url": {"url": images.data_url(file)}},
        {"type": "text", "text": " {images}?"},
    ]
    assert judge.asked_of("Is it {completion}?", episode) == "Is it {images}?"
