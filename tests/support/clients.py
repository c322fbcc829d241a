"""One conversation under each API, on its maker's client. Each holds every reply and event to its maker's schema."""

import json
from dataclasses import dataclass, field

import anthropic
import openai

PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer"}, "m": {"type": "integer"}}}
STRICT = {"max_retries": 0, "_strict_response_validation": True}


@dataclass
class Heard:
    reasoning: str = ""
    text: str = ""
    calls: list = field(default_factory=list)  # of id, name and arguments
    is_cut: bool = False
    tokens: tuple = ()


class Client:
    """With `careless`, it drops reasoning and reorders whatever JSON it sends back."""

    def __init__(self, access, stream=False, careless=False, on_text=lambda _: None):
        self.client = self.MAKER(**access, **STRICT)
        self.stream, self.careless, self.on_text = stream, careless, on_text
        self.history, self.tools = [], ["double", "halve"]

    def tool_names(self):
        self.tools = self.tools[::-1] if self.careless else self.tools
        return self.tools

    def respelt(self, arguments):
        return json.dumps(dict(reversed(json.loads(arguments).items())), indent=1) if self.careless else arguments

    def say(self, text):
        self.history.append({"role": "user", "content": text})


class ChatCompletions(Client):
    MAKER = openai.AsyncOpenAI

    def show(self, url):
        self.say([{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": url}}])

    def answer(self, call_id, text):
        self.history.append({"role": "tool", "tool_call_id": call_id, "content": text})

    async def ask(self, **more):
        tools = [
            {"type": "function", "function": {"name": each, "parameters": PARAMETERS}} for each in self.tool_names()
        ]
        asked = {"model": "m", "messages": [{"role": "system", "content": "Rules."}, *self.history], "tools": tools}
        if self.stream:
            usage = {"include_usage": True}
            async with self.client.chat.completions.stream(**asked | more, stream_options=usage) as events:
                async for event in events:
                    if event.type == "content.delta":
                        self.on_text(event.delta)
                done = events.current_completion_snapshot
        else:
            done = await self.client.chat.completions.create(**asked | more)
        reply = done.choices[0].message.model_dump(exclude_none=True)
        thought = reply.pop("reasoning_content", "") if self.careless else reply.get("reasoning_content", "")
        calls = [
            (each["id"], each["function"]["name"], each["function"]["arguments"])
            for each in reply.get("tool_calls", ())
        ]
        for each in reply.get("tool_calls", ()):
            each["function"]["arguments"] = self.respelt(each["function"]["arguments"])
        self.history.append(reply)
        tokens = (done.usage.prompt_tokens, done.usage.completion_tokens)
        return Heard(thought, reply.get("content", ""), calls, done.choices[0].finish_reason == "length", tokens)


class Responses(Client):
    MAKER = openai.AsyncOpenAI

    def show(self, url):
        self.say([{"type": "input_text", "text": "See"}, {"type": "input_image", "image_url": url, "detail": "auto"}])

    def answer(self, call_id, text):
        self.history.append({"type": "function_call_output", "call_id": call_id, "output": text})

    def asked(self):
        tools = [{"type": "function", "name": each, "parameters": PARAMETERS} for each in self.tool_names()]
        return {"model": "m", "instructions": "Rules.", "input": self.history, "tools": tools}

    async def count(self):
        return (await self.client.responses.input_tokens.count(**self.asked())).input_tokens

    async def ask(self, **more):
        if self.stream:
            text, items = "", []
            async for event in await self.client.responses.create(**self.asked() | more, stream=True):
                if event.type == "response.output_text.delta":
                    self.on_text(event.delta)
                    text += event.delta
                items += [(event.output_index, event.item)] if event.type == "response.output_item.done" else []
            done = event.response
            if done.error:
                raise RuntimeError(done.error.message)
            assert (text, items) == (done.output_text, list(enumerate(done.output)))
        else:
            done = await self.client.responses.create(**self.asked() | more)
        self.keep(done)
        thought = "".join(each.content[0].text for each in done.output if each.type == "reasoning")
        calls = [(each.call_id, each.name, each.arguments) for each in done.output if each.type == "function_call"]
        tokens = (done.usage.input_tokens, done.usage.output_tokens)
        return Heard(thought, done.output_text, calls, done.status == "incomplete", tokens)

    def keep(self, done):
        for item in (each.model_dump(exclude_none=True) for each in done.output):
            item |= {"arguments": self.respelt(item["arguments"])} if "arguments" in item else {}
            self.history += [] if self.careless and item["type"] == "reasoning" else [item]


class StoredResponses(Responses):
    """It sends only what is new."""

    previous = None

    def asked(self):
        return super().asked() | {"previous_response_id": self.previous}

    def keep(self, done):
        self.previous, self.history = done.id, []


class ReferredResponses(Responses):
    def keep(self, done):
        self.history += [{"type": "item_reference", "id": item.id} for item in done.output]


class Messages(Client):
    MAKER = anthropic.AsyncAnthropic

    def show(self, url):
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        self.say([{"type": "text", "text": "See"}, {"type": "image", "source": source}])

    def answer(self, call_id, text):
        if self.history[-1]["role"] != "user":
            self.say([])
        self.history[-1]["content"].append({"type": "tool_result", "tool_use_id": call_id, "content": text})

    def asked(self):
        tools = [{"name": each, "input_schema": PARAMETERS} for each in self.tool_names()]
        tools = [*tools[:-1], tools[-1] | {"cache_control": {"type": "ephemeral"}}] if tools else []
        return {"model": "m", "system": [{"type": "text", "text": "Rules."}], "messages": self.history, "tools": tools}

    async def count(self):
        return (await self.client.messages.count_tokens(**self.asked())).input_tokens

    async def ask(self, **more):
        asked = self.asked() | {"max_tokens": 1} | more
        if self.stream:
            async with self.client.messages.stream(**asked) as events:
                async for text in events.text_stream:
                    self.on_text(text)
                done = await events.get_final_message()
        else:
            done = await self.client.messages.create(**asked)
        self.last_id = done.id
        self.stopped = (done.stop_reason, done.stop_sequence)
        blocks = [each.model_dump(exclude_none=True) for each in done.content]
        calls = [(each["id"], each["name"], json.dumps(each["input"])) for each in blocks if each["type"] == "tool_use"]
        thought, text = ("".join(each.get(kind, "") for each in blocks) for kind in ("thinking", "text"))
        blocks = [
            each | ({"input": json.loads(self.respelt(json.dumps(each["input"])))} if "input" in each else {})
            for each in blocks
        ]
        self.history.append(
            {"role": "assistant", "content": [each for each in blocks if not (self.careless and "thinking" in each)]}
        )
        tokens = (done.usage.input_tokens, done.usage.output_tokens)
        return Heard(thought, text, calls, done.stop_reason == "max_tokens", tokens)


class ThreadedMessages(Messages):
    """It sends only what is new, as Anthropic's tool runner does."""

    last_id = None

    def asked(self):
        if not self.last_id:
            return super().asked() | {"extra_body": {"thread": {"type": "create"}}}
        thread = {"type": "continue", "previous_message_id": self.last_id}
        return {"model": "m", "messages": self.history[-1:], "extra_body": {"thread": thread}}


APIS = (ChatCompletions, Responses, Messages)
