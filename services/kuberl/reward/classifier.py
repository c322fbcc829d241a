"""Reward models: Hugging Face sequence classifiers, given whatever episodes are waiting as one batch."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from kuberl.chat.template import Chat, TemplateError, pretrained_tokenizer
from kuberl.errors import InputError, check_reachable
from kuberl.models.source import hub_options, load_config
from kuberl.spec.model import Model
from kuberl.spec.tasks import Reward
from kuberl.text import suggest

# Padding included.
BATCH_TOKENS = 8192
_GATHER_SECONDS = 0.01

Inputs = dict[str, list[int]]


@dataclass(frozen=True)
class _Waiting:
    episode: Mapping[str, Any]
    result: asyncio.Future[dict[str, Any]]


class Classifier:
    def __init__(self, reward: Reward, place: str) -> None:
        """Reads no weights."""
        self._place = place
        args = reward.args
        names = {"name": reward.model, "revision": args.get("revision")}
        self._source = Model.model_validate(names | {"trustRemoteCode": args.get("trustRemoteCode", False)})
        with self._blamed():
            self._config = load_config(self._source)
            self._tokenizer = pretrained_tokenizer(self._source)
            self._chat = Chat(self._source) if self._tokenizer.chat_template else None
        if not any("Classification" in name or "Reward" in name for name in self._config.architectures or ()):
            raise InputError(f"{place}.model: {reward.model} is not a sequence classifier")
        labels = {name: index for index, name in (self._config.id2label or {}).items()}
        if len(labels) > 1 and args.get("label") not in labels:
            raise InputError(f"{place}.args.label: name the class to score; {suggest(str(args.get('label')), labels)}")
        if len(labels) == 1 and "label" in args:
            raise InputError(f"{place}.args.label: has no effect on a model with one output; remove it")
        self._label = int(labels[str(args["label"])]) if "label" in args else None
        limits = (getattr(self._config, "max_position_embeddings", None), self._tokenizer.model_max_length)
        self._limit: int = min(1 << 20, *filter(None, limits))
        self._pad: int | None = getattr(self._config, "pad_token_id", None)
        self._waiting: list[_Waiting] = []
        self._working: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, "classifier")

    def load(self, gpu: bool, threads: int = 1) -> None:
        self._thread.submit(torch.set_num_threads, max(threads, torch.get_num_threads()))
        with self._blamed():
            try:
                loaded: Any = AutoModelForSequenceClassification.from_pretrained(
                    self._source.location,
                    dtype="auto" if gpu else torch.float32,
                    output_loading_info=True,
                    **hub_options(self._source),
                )
            except (OSError, ValueError) as error:
                check_reachable(error, self._source.location)
                raise InputError(f"spec.model.name: cannot load {self._source.location}: {error}") from None
        if missing := sorted(loaded[1]["missing_keys"]):
            raise InputError(f"{self._place}.model: {self._source.location} lacks {missing[0]}, which would be random")
        self._model = loaded[0].eval().to("cuda" if gpu else "cpu")

    async def grade(self, episode: Mapping[str, Any]) -> dict[str, Any]:
        self._waiting.append(waiting := _Waiting(episode, asyncio.get_running_loop().create_future()))
        if self._working is None or self._working.done():
            self._working = asyncio.create_task(self._work())
        return await waiting.result

    async def _work(self) -> None:
        await asyncio.sleep(_GATHER_SECONDS)
        while self._waiting:
            taken, self._waiting = self._waiting, []
            try:
                results = await asyncio.wrap_future(self._thread.submit(self._grade, [each.episode for each in taken]))
            except Exception as error:
                results = [{"error": f"failed: {error!r}"}] * len(taken)
            for each, result in zip(taken, results, strict=True):
                if not each.result.done():
                    each.result.set_result(result)

    def _grade(self, episodes: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        results: dict[int, dict[str, Any]] = {}
        inputs: dict[int, Inputs] = {}
        for index, episode in enumerate(episodes):
            try:
                inputs[index] = self._encode(episode)
            except TemplateError as error:
                results[index] = {"error": f"cannot be asked: its chat template refuses the episode: {error}"}
        longest_first = sorted(inputs, key=lambda index: -len(inputs[index]["input_ids"]))
        while longest_first:
            count = max(1, BATCH_TOKENS // len(inputs[longest_first[0]]["input_ids"]))
            batch, longest_first = longest_first[:count], longest_first[count:]
            for index, score in zip(batch, self._scores([inputs[index] for index in batch]), strict=True):
                results[index] = {"score": score, "numbers": {}, "details": {}}
        return [results[index] for index in range(len(episodes))]

    def _encode(self, episode: Mapping[str, Any]) -> Inputs:
        if chat := self._chat:
            rendered = chat.render(list(map(chat.guarded, episode["messages"])), opening=False)
            return {"input_ids": chat.tokenise(rendered)[-self._limit :]}
        prompt = episode["prompt"]
        asked = prompt if isinstance(prompt, str) else "\n".join(message["content"] for message in prompt)
        options = {"truncation": True, "max_length": self._limit, "split_special_tokens": True}
        return {name: rows[0] for name, rows in self._tokenizer([asked], [episode["response"]], **options).items()}

    @torch.inference_mode()
    def _scores(self, batch: list[Inputs]) -> list[float]:
        # A decoder scores the last token that is not padding, so padding must be no token that the batch has.
        used = {token for inputs in batch for token in inputs["input_ids"]}
        pad = self._pad if self._pad is not None else next(n for n in range(len(used) + 1) if n not in used)
        self._model.config.pad_token_id = pad
        rows = [inputs | {"attention_mask": [1] * len(inputs["input_ids"])} for inputs in batch]
        padded = {
            name: torch.nn.utils.rnn.pad_sequence(
                [torch.tensor(row[name]) for row in rows],
                batch_first=True,
                padding_value=pad if name == "input_ids" else 0,
            ).to(self._model.device)
            for name in rows[0]
        }
        logits = self._model(**padded).logits.float()
        return list((logits[:, 0] if self._label is None else logits.softmax(-1)[:, self._label]).tolist())

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        """The loaders' errors name spec.model. This makes them name the reward instead."""
        try:
            yield
        except InputError as error:
            message = str(error).partition(": ")[2].replace("model.trustRemoteCode", "args.trustRemoteCode")
            raise InputError(f"{self._place}.model: {message}") from None
