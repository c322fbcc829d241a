"""Rewards from a model behind an OpenAI-compatible API."""

import asyncio
import contextlib
import email.utils
import json
import logging
import os
import random
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import aiohttp

from kuberl.content import Part, hashes_in, in_openai_form
from kuberl.errors import InputError
from kuberl.images import Image
from kuberl.reward.judgements import NoScoreError, score_in
from kuberl.spec.job import JobSpec
from kuberl.spec.tasks import Judge, Reward
from kuberl.text import excerpt

log = logging.getLogger(__name__)

ATTEMPTS = 6
# Tries do not count while a judge answers nobody, for up to this long.
OUTAGE_SECONDS = 600.0
LONGEST_PAUSE = 15.0
# A judge that asks for a longer wait is out of quota, and the episode fails.
LONGEST_WAIT = 300.0
_MOST_BYTES = 8 << 20


def check_keys(spec: JobSpec) -> None:
    for place, task, _ in spec.all_tasks():
        for index, reward in enumerate(task.rewards):
            if (name := reward.judge and reward.judge.api_key_env) and not os.environ.get(name):
                raise InputError(f"{place}.rewards.{index}.judge.apiKeyEnv: the variable {name} is not set")


def asked_of(template: str, episode: Mapping[str, Any]) -> str | list[dict[str, Any]]:
    """A message's content: the question, with the episode's images where it has {images}."""
    first, *rest = (question(piece, episode) for piece in template.split("{images}"))
    shown = [Image(hash=name) for name in hashes_in(episode["messages"])] if rest else []
    if not shown:
        return first + "".join(rest)
    parts: list[Part] = [first, *shown, "".join(rest)]
    return in_openai_form([part for part in parts if part != ""], episode["files"])


def question(template: str, episode: Mapping[str, Any]) -> str:
    """In one pass, so that braces in a reply or a row stay as they are."""

    def spoken(message: Mapping[str, Any]) -> str:
        # An agent's calls are not in its messages' text.
        calls = [
            each["function"]
            for each in message.get("tool_calls", ())
            if each["function"]["name"] not in message["content"]
        ]
        return "\n".join(
            [f"{message['role']}: {message['content']}", *(f"{c['name']}({c['arguments']})" for c in calls)]
        )

    def text(value: Any) -> str:
        if isinstance(value, list) and all(isinstance(each, dict) and "role" in each for each in value):
            return "\n\n".join(map(spoken, value))
        return str(value)

    fields = {"conversation": "messages", "prompt": "prompt", "completion": "completion", "answer": "answer"}
    return re.sub(rf"\{{({'|'.join(fields)})\}}", lambda match: text(episode[fields[match[1]]]), template)


def retry_after(headers: Mapping[str, str], now: float) -> float | None:
    """Retry-After is a number of seconds, or a date. OpenAI and Azure also send milliseconds."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with contextlib.suppress(KeyError, ValueError):
            return max(0.0, float(headers[name]) * unit)
    with contextlib.suppress(KeyError, ValueError):
        return max(0.0, email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - now)
    return None


class _UnavailableError(Exception):
    def __init__(self, problem: str, wait: float | None = None, *, busy: bool = False) -> None:
        super().__init__(problem)
        self.wait = None if wait is None else min(wait, LONGEST_WAIT)
        self.busy = busy  # a rate limit, which is never the request's fault


@dataclass
class _Throttle:
    """Limits the requests to one judge, and pauses them all while it is away."""

    turns: asyncio.Semaphore
    closed_until: float = 0.0
    answers: int = 0
    away_since: float | None = None

    def note_answer(self) -> None:
        self.answers += 1
        self.away_since = None

    def note_failure(self, wait: float | None) -> float:
        """Returns how long the judge has been away. The pause grows with that."""
        now = time.monotonic()
        self.away_since = self.away_since or now
        away = now - self.away_since
        pause = random.uniform(0.5, 1) * min(1 + away / 2, LONGEST_PAUSE) if wait is None else max(wait, 0.01)
        self.closed_until = max(self.closed_until, now + pause)
        return away


class Judges:
    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None
        self._throttles: dict[tuple[str, str, int], _Throttle] = {}

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def grade(self, reward: Reward, episode: Mapping[str, Any]) -> dict[str, Any]:
        """A judge's failure is never the model's, so it gives an error and never a 0."""
        judge = reward.judge
        assert judge
        throttle = self._throttles.setdefault(
            (judge.url, judge.model, judge.concurrency), _Throttle(asyncio.Semaphore(judge.concurrency))
        )
        asked = [{"role": "user", "content": asked_of(judge.prompt, episode)}]
        body = {"model": judge.model, **reward.args, "messages": asked}
        failures = 0
        async with throttle.turns:
            answers = throttle.answers
            while failures < ATTEMPTS:
                while (wait := throttle.closed_until - time.monotonic()) > 0:
                    await asyncio.sleep(wait)
                try:
                    result = await self._ask(judge, body, reward.seconds)
                except NoScoreError as error:
                    throttle.note_answer()
                    problem = str(error)
                    failures += 1
                except _UnavailableError as error:
                    problem = str(error)
                    if throttle.away_since is None:
                        log.warning("the judge %s is unavailable, and is waited for: %s", judge.model, problem)
                    away = throttle.note_failure(error.wait)
                    # If it answers others meanwhile, it may be this request that it cannot take.
                    failures += away >= OUTAGE_SECONDS or (throttle.answers > answers and not error.busy)
                else:
                    throttle.note_answer()
                    return result
                answers = throttle.answers
        return {"error": f"failed {ATTEMPTS} times: {problem}"}

    async def _ask(self, judge: Judge, body: dict[str, Any], seconds: float) -> dict[str, Any]:
        self._session = self._session or aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), trust_env=True)
        url = judge.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        headers = {"Authorization": f"Bearer {os.environ[judge.api_key_env].strip()}"} if judge.api_key_env else {}
        content = bytearray()
        try:
            async with self._session.post(
                url, json=body, headers=headers, timeout=aiohttp.ClientTimeout(seconds)
            ) as response:
                async for chunk in response.content.iter_any():
                    if len(content := content + chunk) > _MOST_BYTES:
                        return {"error": "sent a reply of over 8 MiB"}
        except (aiohttp.ClientError, TimeoutError) as failure:
            raise _UnavailableError(str(failure) or f"no answer in {seconds:g} s") from None
        said = f"HTTP {response.status}: {excerpt(content.decode(errors='replace'), 300)}"
        wait = retry_after(response.headers, time.time())
        if (response.status in (408, 429) or response.status >= 500) and (wait or 0) <= LONGEST_WAIT:
            raise _UnavailableError(said, wait, busy=response.status == 429)
        try:
            answer = json.loads(content)
            # Some gateways report the failure of the model behind them in this way.
            if isinstance(error := answer.get("error"), dict) and error.get("code") in (400, 401, 402, 403, 404, 413):
                return {"error": f"answered {said}"}
            if response.ok and (error or answer.get("choices", ...) in ([], None)):
                raise _UnavailableError(said, wait)
            choice = answer["choices"][0]
            if choice.get("finish_reason") == "error":
                raise _UnavailableError(said, wait)
            reply = choice["message"]["content"] or ""
        except (ValueError, LookupError, TypeError, AttributeError):
            return {"error": f"answered {said}"}
        if choice.get("finish_reason") == "length":
            raise NoScoreError("its reply was cut off; raise max_tokens in the reward's args")
        try:
            score = score_in(str(reply), judge.prompt, judge.range)
        except NoScoreError as advice:
            raise NoScoreError(f"no score in {excerpt(reply, 300)}; {advice}") from None
        return {"score": score, "numbers": {}, "details": {"reply": reply}}
