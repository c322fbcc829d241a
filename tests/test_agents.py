"""Agents on the official openai client."""

import json

import openai
import pytest

from tests.support.stage import call

AGENTS = """
import asyncio, json, pathlib
import openai

TOOLS = [{"type": "function", "function": {"name": "double", "parameters": {"type": "object"}}}]

def loop(base_url, api_key, messages, stream=False):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    pathlib.Path(__file__).with_name("key").write_text(json.dumps({"base_url": base_url, "api_key": api_key}))
    asked = {"model": client.models.list().data[0].id, "messages": messages, "tools": TOOLS, "max_tokens": 1}
    while True:
        if stream:
            with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as events:
                done = events.get_final_completion()
        else:
            done = client.chat.completions.create(**asked)
        reply = done.choices[0].message
        if not reply.tool_calls:
            return done.usage.completion_tokens
        assert done.choices[0].finish_reason == "tool_calls"
        messages.append(reply)
        for call in reply.tool_calls:
            text = str(2 * json.loads(call.function.arguments)["n"])
            messages.append({"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": text}]})

async def branching(base_url, api_key, messages):
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)

    async def ask(history):
        done = await client.chat.completions.create(model="any", messages=history, stop="!")
        return done.choices[0].message.content

    first, _ = await asyncio.gather(ask(messages), ask([{"role": "developer", "content": "Other."}, *messages]))
    more = {"role": "user", "content": "More."}
    await ask([*messages, {"role": "assistant", "content": "A summary."}, more])
    await ask([*messages, {"role": "assistant", "content": first}, more])
    return float(first == "one")

async def impatient(base_url, api_key, messages):
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key, max_retries=0)
    shots = [{"role": "user", "content": "Example"}, {"role": "assistant", "content": "Worked"}, *messages]
    try:
        await client.chat.completions.create(model="any", messages=shots, timeout=0.5)
    except openai.APITimeoutError:
        await asyncio.sleep(0.5)
        await asyncio.gather(*(client.chat.completions.create(model="any", messages=shots) for _ in range(3)))

async def crowd(base_url, api_key, messages):
    create = openai.AsyncOpenAI(base_url=base_url, api_key=api_key).chat.completions.create
    await asyncio.gather(*(create(model="any", messages=messages) for _ in range(6)), return_exceptions=True)

def response(solution_str):
    return float(solution_str == "ok")

async def odd(base_url, api_key, messages):
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
    reply = (await client.chat.completions.create(model="any", messages=messages)).choices[0].message.content
    if reply == "sleep":
        await asyncio.sleep(600)
    if reply == "misuse":
        for wrong in ({"n": 2}, {"messages": [{"role": "robot"}]}, {"messages": []}, {"tools": [1]}):
            try:
                await client.chat.completions.create(**{"model": "any", "messages": messages} | wrong)
                return 0
            except openai.BadRequestError:
                pass
        try:
            await client.chat.completions.create(model="any", messages=[{"role": "user", "content": "x" * (17 << 20)}])
        except openai.BadRequestError as error:
            return int("limit of 16 MiB" in error.message)
    return {"none": None, "text": "good"}[reply]
"""


async def start(stage, name, args=None, **task):
    stage.project.write("agents.py", AGENTS)
    await stage.start({"agent": {"python": f"agents.py:{name}", "args": args or {}}} | task)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("style", ["chatml", "llama3", "qwen3"])
async def test_a_tool_loop_is_one_sequence(stage, chat_models, style, stream):
    stage.project.model = chat_models[style]
    await start(stage, "loop", {"stream": stream})
    # Spaced as no template would write it.
    spelt = (
        '{ "name":"double","parameters":{"n":%d} }'
        if style == "llama3"
        else '<tool_call>{ "name":"double","arguments":{"n":%d}}</tool_call>'
    )
    replies = [spelt % 21, spelt % 42, "84"]
    episode = await stage.play(*replies)
    end = "<|eot_id|>" if style == "llama3" else "<|im_end|>"
    assert stage.trained(episode) == ["".join(reply + end for reply in replies)], episode.error
    assert (episode.reward, episode.ending) == (3, "stop")
    assert [message["content"] for message in episode.messages if message["role"] == "tool"] == ["42", "84"]
    assert json.loads(episode.messages[1]["tool_calls"][0]["function"]["arguments"]) == {"n": 21}


async def test_a_limit_ends_the_episode_with_0_and_then_its_key_is_dead(stage, project):
    await start(stage, "loop", maxTurns=2)
    episode = await stage.play(call("double", n=1))
    assert (episode.ending, episode.reward, len(stage.model.prompts)) == ("max_turns", 0, 2)
    async with openai.AsyncOpenAI(**json.loads((project.folder / "key").read_text())) as client:
        with pytest.raises(openai.AuthenticationError):
            await client.chat.completions.create(model="any", messages=[{"role": "user", "content": "?"}])


async def test_calls_that_extend_no_other_are_sequences_of_their_own(stage):
    await start(stage, "branching")
    episode = await stage.play("one! two", "next")
    assert episode.reward == 1 and sorted(stage.trained(episode)) == ["next<|im_end|>", "one!", "one!next<|im_end|>"]


async def test_a_call_given_up_is_not_trained_and_calls_side_by_side_share_the_limit(stage):
    stage.project.write("agents.py", AGENTS)
    task = {"agent": {"python": "agents.py:impatient"}, "rewards": [{"python": "agents.py:response"}], "maxTurns": 3}
    await stage.start(task, sampling={"maxResponseTokens": 800})
    stage.model.pause = 2
    episode = await stage.play("ok")
    assert (stage.trained(episode), episode.ending, episode.reward) == (["ok<|im_end|>"] * 3, "stop", 1)


async def test_calls_that_wait_for_room_do_not_pass_max_turns(stage):
    stage.project.write("agents.py", AGENTS)
    task = {"agent": {"python": "agents.py:crowd"}, "maxTurns": 2}
    await stage.start(task, sampling={"maxNewTokens": 100, "maxResponseTokens": 150})
    stage.model.pause = 1
    episode = await stage.play("ok")
    assert (len(stage.trained(episode)), episode.ending) == (2, "max_turns")


async def test_an_agent_that_fails_on_a_cut_reply_is_scored(stage):
    stage.project.write("agents.py", AGENTS)
    await stage.start({"agent": {"python": "agents.py:odd"}}, sampling={"maxNewTokens": 5})
    episode = await stage.play("a long reply")
    assert (episode.ending, episode.reward) == ("length", 0)


async def test_what_goes_wrong(stage):
    await start(stage, "odd", timeoutSeconds=5)
    assert (await stage.play("misuse")).reward == 1
    late = await stage.play("sleep")
    assert (late.ending, late.reward) == ("timeout", 0)
    for reply, error in {"none": "no reward applied", "text": "returned 'good'", "other": "KeyError: 'other'"}.items():
        assert error in (await stage.play(reply)).error
