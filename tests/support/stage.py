"""Episodes on real environment, sandbox and reward services, in this process. Only the model is a script."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

from kuberl.chat.template import Chat
from kuberl.coordinator.discovery import describe_tools
from kuberl.data.tasks import load_tasks
from kuberl.environment import main as environment
from kuberl.episodes import GroupId
from kuberl.reward import main as reward
from kuberl.runner.groups import GroupRunner
from kuberl.runner.interface import GroupRequest, Setup
from kuberl.sandbox import main as sandbox
from kuberl.v1.rollout_pb2 import Chunk
from kuberl.v1.rollout_pb2_grpc import add_RolloutServicer_to_server
from tests.support.services import Mesh
from tests.support.tiny import END_OF_TURN


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class ScriptedModel:
    Load = Update = None

    def __init__(self, chat):
        self.chat, self.script, self.prompts, self.pause = chat, None, [], 0
        self.seeds, self.images = [], []
        self.drip = None  # awaited after each token, with the text so far. If it returns True, the stream breaks off.

    async def Generate(self, request, context):
        self.prompts.append(prompt := self.chat.raw_text(list(request.token_ids)))
        self.seeds.append(request.seed)
        self.images.append([image.data for image in request.images])
        # A character at a time, which is not how the tokenizer would spell it.
        token_ids = [token for char in self.script(prompt) for token in self.chat.encode(char)] + [END_OF_TURN]
        finish = Chunk.STOP if len(token_ids) <= request.max_new_tokens else Chunk.LENGTH
        token_ids = token_ids[: request.max_new_tokens]
        if self.drip:
            begun = self.chat.raw_text(list(request.token_ids)).rpartition("assistant\n")[2]
            done = sum(len(self.chat.encode(char)) for char in begun)
            for count in range(done + 1, len(token_ids)):
                yield Chunk(token_ids=[token_ids[count - 1]], logprobs=[-1], version=len(self.prompts))
                if await self.drip(self.chat.raw_text(token_ids[:count]), context):
                    return
            token_ids = token_ids[-1:]
        if self.pause:
            yield Chunk(token_ids=[token_ids.pop(0)], logprobs=[-1])
            await asyncio.sleep(self.pause)
        yield Chunk(token_ids=token_ids, logprobs=[-1] * len(token_ids), finish=finish)


class Stage:
    def __init__(self, project):
        self.project, self.mesh, self.services = project, Mesh(project.folder / "mesh"), {}

    async def start(self, task, **sections):
        sampling = {"maxNewTokens": 400} | sections.pop("sampling", {})
        self.project.manifest(
            tasks=[{"name": "t", "data": {"path": "train.jsonl"}} | task], sampling=sampling, **sections
        )
        spec = self.spec = self.project.job().spec
        self.chat, coordinator = Chat(spec.model), self.mesh.node("coordinator")
        tasks = {}
        self._runner = GroupRunner(coordinator, Setup(spec, tasks), self.chat, lambda _: None)
        self.routers, self.endpoint = self._runner.routers, self._runner.endpoint
        self.model = ScriptedModel(self.chat)
        for role, needed in {
            "rollout": 1,
            "reward": spec.tasks[0].rewards,
            "environment": 1,
            "sandbox": spec.sandbox_in_use,
        }.items():
            if needed:
                await self.serve(role)
        tools = await describe_tools(coordinator, self.services["environment"][0].member.address)
        (self.source,) = load_tasks(spec, self.chat, tools)
        tasks[self.source.place] = self.source
        await self._runner.start()

    async def start_held(self, sampling=None, **task):
        agent = {"python": "tests.support.held:agent", "args": {"folder": str(self.project.folder)}}
        await self.start({"agent": agent} | task, sampling=sampling or {})

    async def serve(self, role):
        async def rollout():
            add_RolloutServicer_to_server(self.model, node.server)
            node.member.weights.SetInParent()
            await node.serve()
            await node.heartbeats()

        node = self.mesh.node(role)
        mains = {
            "rollout": rollout,
            "reward": lambda: reward.main(node, self.spec, 2),
            "environment": lambda: environment.main(node, self.spec, self.project.folder),
            "sandbox": lambda: sandbox.main(node, 2, confined=True),
        }
        task = asyncio.create_task(mains[role]())
        while not node.ready:
            for done in (await asyncio.wait([task], timeout=0.02))[0]:
                done.result()
        self.services[role] = (node, task)
        self.routers[role].heard_from(node.member)
        asyncio.get_running_loop().call_later(0.1, self._heartbeat, role, node)

    def _heartbeat(self, role, node):
        if self.services.get(role, (None,))[0] is node:
            self.routers[role].heard_from(node.member)
            asyncio.get_running_loop().call_later(0.1, self._heartbeat, role, node)

    async def stop(self, role):
        node, task = self.services.pop(role)
        await node.server.stop(None)
        node.stop()
        await task
        await self.routers[role].keep_only([])

    async def group(self, script, size, row=0):
        self.model.script = script
        request = GroupRequest(self.source.place, GroupId("t", 0, row), self.source.rows[row], range(size), 0, 1)
        return await self._runner.run(request)

    async def play(self, *replies):
        """One episode, in which the model gives these replies, and then the last one again."""
        self.model.prompts.clear()

        def script(prompt):
            turn = prompt.count("<|im_start|>assistant") + prompt.count("assistant<|end_header_id|>")
            return replies[min(turn, len(replies)) - 1]

        return (await self.group(script, 1))[0]

    @contextlib.asynccontextmanager
    async def agent(self, *replies):
        """An open episode whose agent is the test itself. It needs `start_held`."""
        playing = asyncio.create_task(self.play(*replies))
        held = SimpleNamespace(access=await self.access())
        try:
            yield held
        except BaseException:
            playing.cancel()
            raise
        (self.project.folder / "access.json").unlink()
        held.episode = await playing

    async def access(self):
        async with asyncio.timeout(60):
            while not (path := self.project.folder / "access.json").exists():
                await asyncio.sleep(0.01)
        return json.loads(path.read_text())

    def trained(self, episode):
        """The text that bears loss in each sequence."""
        return [self.chat.raw_text(each.token_ids[each.loss_mask].tolist()) for each in episode.sequences]

    async def close(self):
        with contextlib.suppress(AttributeError):
            await self._runner.close()
        for role in list(self.services):
            await self.stop(role)


def observations(episode):
    first = next(index for index, message in enumerate(episode.messages) if message["role"] == "assistant")
    return [message["content"] for message in episode.messages[first:] if message["role"] != "assistant"]
