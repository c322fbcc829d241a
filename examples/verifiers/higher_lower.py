"""A verifiers environment of several turns, with its own rubric. Nothing in it knows of KubeRL."""

import re
from collections.abc import Iterator

import verifiers.v1 as vf

__all__ = ["HigherLowerEnv", "HigherLowerTaskset"]

HIGHEST, GUESSES = 20, 3


def guess_in(reply: str | None) -> int | None:
    return int(found[-1]) if (found := re.findall(r"\d{1,4}", reply or "")) else None


class Game(vf.TaskData):
    secret: int


class HigherLowerTask(vf.Task[Game]):
    @vf.reward(weight=1.0)
    async def closeness(self, trace: vf.Trace) -> float:
        guess = guess_in(trace.assistant_messages[-1].content)
        return 0.0 if guess is None else max(0.0, 1 - abs(guess - self.data.secret) / HIGHEST)

    @vf.reward(weight=0.2)
    async def brevity(self, trace: vf.Trace) -> float:
        return 1 / (1 + sum(len(message.content or "") for message in trace.assistant_messages) / 20)


class HigherLowerEnv(vf.SingleAgentEnv):
    async def run(self, task, agents) -> None:
        async with agents.agent.interaction(task) as interaction:
            segment = await interaction.turn()
            for _ in range(GUESSES - 1):
                if segment.terminated or (guess := guess_in(segment.last_reply)) == task.data.secret:
                    break
                hint = "Say a number." if guess is None else "Higher." if guess < task.data.secret else "Lower."
                segment = await interaction.turn(hint)


class HigherLowerTaskset(vf.Taskset[HigherLowerTask, vf.TasksetConfig]):
    def load(self) -> Iterator[HigherLowerTask]:
        for secret in range(1, HIGHEST + 1):
            yield HigherLowerTask(Game(prompt=f"Guess my number from 1 to {HIGHEST}.", secret=secret), self.config.task)
