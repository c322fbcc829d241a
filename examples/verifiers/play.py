"""Runs any verifiers taskset as KubeRL's agent. It needs verifiers 0.4, and nothing of KubeRL.

python play.py TASKSET --rows 64 > rows.jsonl    writes its tasks as rows
python play.py TASKSET                           plays the row on stdin, and prints the rubric's scores
"""

import argparse
import asyncio
import json
import os
import sys

import verifiers.v1 as vf
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.utils.loaders import load_environment, resolve_env_config


def load(taskset: str, harness: str, settings: dict) -> vf.Env:
    """Every agent runs here, since verifiers would otherwise rent a machine for it."""
    settings = settings | {"taskset": {"id": taskset, **settings.get("taskset", {})}}
    here = {"harness": {"id": harness}, "runtime": {"type": "subprocess"}}
    agents = {name: here | settings.get(name, {}) for name in agent_config_fields(resolve_env_config(settings))}
    return load_environment(resolve_env_config(settings | agents))


async def play(env: vf.Env, row: dict) -> dict:
    kind = env.taskset.task_type()
    task = kind(kind.data_type().model_validate(row["task"]), env.config.taskset.task)
    client = vf.EvalClientConfig(base_url=os.environ["OPENAI_BASE_URL"], api_key_var="OPENAI_API_KEY")
    async with env.serving():
        episode = await env.run_episode(task, vf.ModelContext(client=client, model="policy"))
    if not episode.ok:
        sys.exit(f"the episode failed: {[*episode.errors, *(e for trace in episode.traces for e in trace.errors)]}")
    trace = episode.traces[0]
    parts = {name: reward.score for name, reward in trace.rewards.items() if reward}
    return {**trace.metrics, **parts, "reward": trace.reward}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("taskset")
    parser.add_argument("--harness", default="plain_chat")
    parser.add_argument("--config", type=json.loads, default={}, help="verifiers' env config, as JSON")
    parser.add_argument("--rows", type=int)
    flags = parser.parse_args()
    environment = load(flags.taskset, flags.harness, flags.config)
    if flags.rows is None:
        print(json.dumps(asyncio.run(play(environment, json.load(sys.stdin)))))
    for each in environment.taskset.take(flags.rows) if flags.rows else ():
        print(
            json.dumps(
                {"prompt": f"Task {each.data.idx}", "task": each.data.model_dump(mode="json", exclude_defaults=True)}
            )
        )
