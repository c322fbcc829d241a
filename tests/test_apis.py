"""The endpoint's three APIs, on their makers' clients."""

import asyncio
import copy
import itertools
import random
import ssl

import aiohttp
import anthropic
import grpc
import openai
import pytest

from kuberl.apis import chat_completions, messages, responses
from kuberl.apis.common import ApiError
from kuberl.runner.endpoint import UNTRAINED_MODEL
from tests.support.clients import (
    APIS,
    ChatCompletions,
    Messages,
    ReferredResponses,
    Responses,
    StoredResponses,
    ThreadedMessages,
)
from tests.support.stage import call

END = "<|im_end|>"


@pytest.mark.parametrize("style", ["chatml", "qwen3"])
async def test_a_tool_loop_is_one_sequence_under_every_api(stage, chat_models, style):
    stage.project.model = chat_models[style]
    await stage.start_held()
    replies = [
        f"<think>\nTwo é.\n</think>\n\nFirst these.\n{call('double', n=1, m=2)}{call('halve', n=8)}",
        f"<think>\nMore.\n</think>\n\n{call('double', m=4, n=3)}",
        "<think>\nSo.\n</think>\n\nIt is 6 < 7.",
    ]
    apis = (*APIS, StoredResponses, ReferredResponses, ThreadedMessages)
    for api, stream, careless in itertools.product(apis, (False, True), (False, True)):
        async with stage.agent(*replies) as held:
            client, heard = api(held.access, stream, careless), []
            client.say("Go.")
            for _ in replies:
                counted = None if api is ChatCompletions else await client.count()
                heard.append(await client.ask())
                assert counted in (None, heard[-1].tokens[0])
                for call_id, name, _ in heard[-1].calls:
                    client.answer(call_id, f"Result of {name}.")
        episode, case = held.episode, (api.__name__, stream, careless)
        assert stage.trained(episode) == [END.join([*replies, ""])], case
        assert [(each.reasoning, each.text) for each in heard] == [
            ("Two é.", "First these."),
            ("More.", ""),
            ("So.", "It is 6 < 7."),
        ], case
        assert [each[1:] for each in heard[0].calls] == [("double", '{"n": 1, "m": 2}'), ("halve", '{"n": 8}')]
        assert sum(heard[-1].tokens) == len(episode.sequences[0].token_ids)
        assert [each["role"][0] for each in episode.messages] == list("suattata") and episode.reward == 1
        assert all(text in stage.model.prompts[-1] for text in ("Rules.", "Result of halve.", '"properties"'))


@pytest.mark.parametrize("api", APIS)
async def test_a_stream_comes_as_it_is_sampled_and_survives_a_swap_and_a_lost_replica(stage, api):
    await stage.start_held()
    reply, pieces, seen = f"One two three four five.\n{call('double', n=1)}", [], asyncio.Event()

    def hear(piece):
        pieces.append(piece)
        if "".join(pieces) == "One two":
            seen.set()

    async def drip(text, context):
        if text == "One two":
            await asyncio.wait_for(seen.wait(), 60)
        if text.endswith(("four", "<tool")):
            await asyncio.sleep(0.2)
            await context.abort(grpc.StatusCode.UNAVAILABLE, "failed to connect")
        return text.endswith("three")

    stage.model.drip = drip
    async with stage.agent(reply) as held:
        client = api(held.access, stream=True, on_text=hear)
        client.say("Go.")
        heard = await client.ask()
    assert "".join(pieces) == heard.text == "One two three four five." and len(heard.calls) == 1
    assert stage.trained(held.episode) == [reply + END] and len(stage.model.prompts) == 4


PIECES = ["<think>", "</think>", "<th", "<", " ", "\n", "a", "é", "STOP", "ST", "<tool_call>", call("double", n=1)]


async def test_any_reply_streams_as_it_would_come_whole_and_its_sequence_goes_on(stage):
    await stage.start_held()
    draw = random.Random(0)

    async def drip(text, context): ...

    for number in range(60):
        reply = "".join(draw.choices(PIECES, k=draw.randint(0, 6)))
        api, heard = APIS[number % 3], []
        stop = {ChatCompletions: {"stop": "STOP"}, Messages: {"stop_sequences": ["STOP"]}}.get(api, {})
        for stream in (False, True):
            stage.model.drip = drip if stream else None
            async with stage.agent(reply, "Next") as held:
                client = api(held.access, stream, careless=True)
                client.say("Go.")
                heard.append(await client.ask(**stop))
                for call_id, _, _ in heard[-1].calls:
                    client.answer(call_id, "2")
                client.say("More.")
                await client.ask()
            assert len(held.episode.sequences) == 1, (api, stream, reply)
        whole, streamed = heard
        assert (streamed.calls, streamed.tokens) == (whole.calls, whole.tokens), reply
        assert whole.text.strip() in streamed.text, reply
        # Text that has been sent cannot become reasoning.
        if "</think>" not in reply or (reply.startswith("<think>") and reply.count("</think>") == 1):
            assert streamed.text.strip() == whole.text.strip(), reply
        if reply.startswith("<think>") and reply.count("think>") <= 2:
            assert streamed.reasoning == whole.reasoning, reply


@pytest.mark.parametrize("stream", [False, True])
async def test_how_a_reply_ends(stage, stream):
    await stage.start_held(sampling={"maxNewTokens": 8}, maxTurns=1)
    for api in APIS:
        async with stage.agent("A very long reply") as held:
            client = api(held.access, stream)
            client.say("Go.")
            heard = await client.ask()
            client.say("More.")
            with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="maxTurns"):
                await client.ask()
        assert (heard.text, heard.is_cut, held.episode.ending) == ("A very l", True, "max_turns")
    async with stage.agent("Yes. No") as held:
        client = Messages(held.access, stream)
        client.say("Go.")
        assert (await client.ask(stop_sequences=["."])).text == "Yes" and client.stopped == ("stop_sequence", ".")


async def test_a_stream_that_fails_says_so_and_one_that_is_left_is_not_trained(stage):
    await stage.start_held()

    async def refuse(text, context):
        await context.abort(grpc.StatusCode.INTERNAL, "out of order")

    def leave(piece):
        if piece:
            raise EOFError

    async with stage.agent("Hello there") as held:
        stage.model.drip = lambda *_: asyncio.sleep(0.1)
        for api in APIS:
            client = api(held.access, stream=True, on_text=leave)
            client.say("Go.")
            with pytest.raises(EOFError):
                await client.ask()
            await client.client.close()
        stage.model.drip = None
        client = Messages(held.access)
        client.say("Go.")
        await client.ask()
    assert stage.trained(held.episode) == ["Hello there" + END]

    stage.model.drip = refuse
    playing = asyncio.create_task(stage.play("Hello there"))
    for api in APIS:
        client = api(await stage.access(), stream=True)
        client.say("Go.")
        with pytest.raises((openai.APIError, anthropic.APIError, RuntimeError), match="out of order"):
            await client.ask()
    playing.cancel()


async def test_untrained_calls_use_up_nothing_and_rewards_do_not_see_them(stage):
    await stage.start_held(maxTurns=2, sampling={"maxNewTokens": 10, "maxResponseTokens": 60})
    for api in APIS:
        async with stage.agent("Mine", "Again") as held:
            policy, user = api(held.access), api(held.access)
            policy.say("Go.")
            await policy.ask()
            for mark in ({"model": UNTRAINED_MODEL}, {"extra_headers": {"X-KubeRL-Train": "false"}}) * 2:
                user.say("Play the user.")
                await user.ask(**mark)
            policy.say("More.")
            await policy.ask()
            user.say("Sum up.")
            await user.ask(model=UNTRAINED_MODEL)
        episode = held.episode
        assert (stage.trained(episode), episode.ending) == ([f"Mine{END}Again{END}"], "stop")
        assert episode.counts["turns"] == 2 and episode.messages[-2]["content"] == "More."
    async with stage.agent("Mine") as held:
        policy = Responses(held.access)
        policy.say("Go.")
        await policy.ask()
        with pytest.raises(openai.BadRequestError, match="20 untrained calls"):
            for _ in range(21):
                await policy.client.responses.create(model=UNTRAINED_MODEL, input="?")
    assert held.episode.ending == "stop"


async def test_ignored_parameters_are_counted_and_warned_of_once(stage, caplog):
    await stage.start_held()
    ignored = {"max_tokens": 1, "tool_choice": "required", "logprobs": True, "response_format": {"type": "json_object"}}
    async with stage.agent("Hello") as held:
        client = ChatCompletions(held.access)
        for more in (ignored, ignored, {"tool_choice": "auto", "logprobs": False, "user": "me", "n": 1}):
            client.say("Go.")
            assert (await client.ask(**more)).text == "Hello"
    assert held.episode.counts["ignored_parameters"] == 8
    assert sorted(each.args[0] for each in caplog.records if "ignored" in each.msg) == sorted(map(repr, ignored))


async def test_errors_have_each_apis_shape(stage):
    await stage.start_held()
    async with stage.agent("Hello") as held:
        ours, theirs = Responses(held.access).client, Messages(held.access).client
        assert (await ours.models.list()).data[0].id == (await theirs.models.list()).data[0].id
        with pytest.raises(openai.NotFoundError, match=r"POST /v1/responses, .*/v1/messages"):
            await ours.embeddings.create(model="m", input="?")
        with pytest.raises(openai.BadRequestError) as caught:
            await ours.responses.create(model="m", input="?", previous_response_id="resp_1")
        assert caught.value.code == "previous_response_not_found"
        with pytest.raises(openai.BadRequestError, match=r"tools\.0: the endpoint has no 'web_search' tool"):
            await ours.responses.create(model="m", input="?", tools=[{"type": "web_search"}])
        asked = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": [{"type": "document"}]}]}
        for client, status, kind in (
            (theirs, 400, "invalid_request_error"),
            (theirs.copy(api_key="x"), 401, "authentication_error"),
        ):
            with pytest.raises(anthropic.APIStatusError) as refused:
                await client.messages.create(**asked)
            assert (refused.value.status_code, anthropic.types.ErrorResponse(**refused.value.body).error.type) == (
                status,
                kind,
            )
        await ours.responses.create(model="m", input="?")
        turns = [{"role": role, "content": "?"} for role in ("user", "assistant")]
        assert (await theirs.messages.count_tokens(model="m", messages=turns)).input_tokens > 2


async def test_between_pods_it_takes_only_tls_with_the_jobs_certificates(stage):
    await stage.start_held()
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
    async with stage.agent("Hello") as held:
        async with aiohttp.ClientSession(headers={"x-api-key": held.access["api_key"]}) as session:
            assert (await session.get(f"{held.access['base_url']}/models")).status == 200
            for url in (stage.endpoint.url, stage.endpoint.url.replace("https", "http")):
                with pytest.raises(aiohttp.ClientError):
                    await session.get(f"{url}/models", ssl=trusting)
        await Responses(held.access).client.responses.create(model="m", input="?")


def test_a_request_of_any_wrong_shape_is_refused_with_its_place():
    text, url = {"type": "text", "text": "a"}, "data:image/png;base64,AA"
    function = {"name": "f", "arguments": "{}"}
    bodies = {
        lambda body: chat_completions.ChatCompletion(body, "m"): {
            "messages": [
                {"role": "user", "content": [text, {"type": "image_url", "image_url": {"url": url}}]},
                {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]},
            ],
            "tools": [{"function": {"name": "f"}}],
            "stop": ["a"],
        },
        lambda body: responses.Response(body, "m", responses.Stored()): {
            "instructions": "a",
            "previous_response_id": None,
            "input": [
                {"role": "user", "content": [text]},
                {"type": "reasoning", "content": [text]},
                {"type": "function_call", "call_id": "1", **function},
                {"type": "function_call_output", "call_id": "1", "output": "a"},
            ],
            "tools": [{"type": "function", "name": "f", "parameters": {}}],
        },
        lambda body: messages.AnthropicMessage(body, "m", {}): {
            "thread": {"type": "create"},
            "system": [text],
            "messages": [
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "a"},
                        {"type": "tool_use", "id": "1", "name": "f", "input": {}},
                    ],
                },
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [text]}]},
            ],
            "tools": [{"name": "f", "input_schema": {}}],
        },
    }

    def places(value, path=()):
        inside = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        return [each for key, child in inside for each in ((*path, key), *places(child, (*path, key)))]

    for read, good in bodies.items():
        read(good)
        for path, wrong in itertools.product(places(good), (None, 1, "x", [], [1], {}, {"a": 1})):
            holder = body = copy.deepcopy(good)
            for key in path[:-1]:
                holder = holder[key]
            holder[path[-1]] = wrong
            try:
                request = read(body).request
            except ApiError as error:
                assert str(error).startswith(tuple(good)), (path, wrong)
            else:
                assert all(isinstance(part, str | tuple) for each in request.messages for part in each["content"])
