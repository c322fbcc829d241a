"""Rewards from a model behind an OpenAI-compatible API."""

import asyncio
import contextlib
import email.utils
import json
import math
import os
import random
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import aiohttp

from kuberl.chat import reasoning
from kuberl.errors import InputError
from kuberl.spec.job import JobSpec
from kuberl.spec.tasks import Judge, Reward
from kuberl.text import excerpt

ATTEMPTS = 6
# A judge that asks for a longer wait is out of quota, and the episode fails.
LONGEST_WAIT = 300.0
_MOST_BYTES = 8 << 20
_NUMBER = r"-?(?:\d+(?:\.\d+)?|\.\d+)"


def check_keys(spec: JobSpec) -> None:
    for place, task, _ in spec.all_tasks():
        for index, reward in enumerate(task.rewards):
            if (name := reward.judge and reward.judge.api_key_env) and not os.environ.get(name):
                raise InputError(f"{place}.rewards.{index}.judge.apiKeyEnv: the variable {name} is not set")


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


def score_in(reply: str) -> float | None:
    """The number after the last "score", or a reply that is only a number. Any other number may mean anything."""
    reply = reasoning.split(reply).answer
    labelled = re.findall(rf"score(?:\s+(?:is|of))?[\s\"'*:=>\[]*({_NUMBER})", reply, re.IGNORECASE)
    found = labelled[-1:] or re.findall(rf"\A[\s*\[]*({_NUMBER})[\s*\].]*\Z", reply)
    return float(found[0]) if found and math.isfinite(float(found[0])) else None


def retry_after(header: str | None, now: float) -> float | None:
    """It is a number of seconds, or a date."""
    with contextlib.suppress(TypeError, ValueError):
        return max(0.0, float(header))  # type: ignore[arg-type]
    with contextlib.suppress(TypeError, ValueError):
        return max(0.0, email.utils.parsedate_to_datetime(header or "").timestamp() - now)
    return None


class _AskAgainError(Exception):
    pass


@dataclass
class _Throttle:
    """Limits the requests to one judge."""

    turns: asyncio.Semaphore
    closed_until: float = 0.0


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
        asked = [{"role": "user", "content": question(judge.prompt, episode)}]
        body = {"model": judge.model, **reward.args, "messages": asked}
        async with throttle.turns:
            for attempt in range(ATTEMPTS):
                while (wait := throttle.closed_until - time.monotonic()) > 0:
                    await asyncio.sleep(wait)
                try:
                    return await self._ask(judge, throttle, body, reward.seconds)
                except (_AskAgainError, aiohttp.ClientError, TimeoutError) as error:
                    problem = str(error) or f"no answer in {reward.seconds:g} s"
                if throttle.closed_until <= time.monotonic() and attempt + 1 < ATTEMPTS:
                    await asyncio.sleep(random.uniform(0.5, 1) * 2**attempt)
        return {"error": f"failed {ATTEMPTS} times: {problem}"}

    async def _ask(self, judge: Judge, throttle: _Throttle, body: dict[str, Any], seconds: float) -> dict[str, Any]:
        self._session = self._session or aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), trust_env=True)
        url = judge.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        headers = {"Authorization": f"Bearer {os.environ[judge.api_key_env].strip()}"} if judge.api_key_env else {}
        async with self._session.post(
            url, json=body, headers=headers, timeout=aiohttp.ClientTimeout(seconds)
        ) as response:
            content = bytearray()
            async for chunk in response.content.iter_any():
                if len(content := content + chunk) > _MOST_BYTES:
                    return {"error": "sent a reply of over 8 MiB"}
            said = f"HTTP {response.status}: {excerpt(content.decode(errors='replace'), 300)}"
            wait = retry_after(response.headers.get("Retry-After"), time.time())
        if (response.status in (408, 429) or response.status >= 500) and (wait or 0) <= LONGEST_WAIT:
            # Pause all requests to this judge, or the others would keep hitting its rate limit.
            throttle.closed_until = max(throttle.closed_until, time.monotonic() + (wait or 0))
            raise _AskAgainError(said)
        try:
            choice = json.loads(content)["choices"][0]
            reply = choice["message"]["content"] or ""
        except (ValueError, LookupError, TypeError):
            return {"error": f"answered {said}"}
        if choice.get("finish_reason") == "length":
            raise _AskAgainError("its reply was cut off; raise max_tokens in the reward's args")
        if (score := score_in(str(reply))) is None:
            raise _AskAgainError(f"no score in {excerpt(reply, 300)}; ask it to end with 'Score: NUMBER'")
        return {"score": score, "numbers": {}, "details": {"reply": reply}}
