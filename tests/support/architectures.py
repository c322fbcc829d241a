"""Takes a tiny model of any type through trainer, sync, engine, checkpoint and export, against transformers itself."""

import asyncio
import contextlib
import copy
import itertools
import random
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from kuberl.errors import InputError
from kuberl.memory.shape import ModelShape
from kuberl.models import loading, miniature, source, trial
from kuberl.models.stored import StoredWeights
from kuberl.rollout.embedded import EmbeddedEngine
from kuberl.runs.checkpoints import Saved
from kuberl.runs.export import export
from kuberl.trainer.learner import Learner
from kuberl.trainer.optimiser import Optimiser
from kuberl.v1.rollout_pb2 import GenerateRequest
from kuberl.weights.layout import covers
from tests.support import ranks, tiny
from tests.support.architecture_settings import SETTINGS
from tests.support.jobs import Project

MOST_LOGPROB_ERROR, MOST_GRADIENT_ERROR = 1e-4, 1e-3
TEMPERATURE = 0.7
SAMPLED = -50  # so low that every importance weight is at its cap of 2
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers")
LAYER_LISTS = ("layer_types", "mlp_layer_types", "layers_block_type")


class Result(NamedTuple):
    outcome: str  # packed, plain, refused, crashed, wrong, or not run (by transformers itself)
    detail: str = ""


def save(folder, kind, vocabulary=None, **settings):
    """Returns the class that transformers loads it with."""
    config = _shallow(CONFIG_MAPPING[kind], SETTINGS.get(kind, {}) | settings)
    if "is_decoder" in vars(config):
        config.is_decoder = True
    config.is_encoder_decoder = False
    config = miniature.cut_down(config)
    if vocabulary:
        config.get_text_config().vocab_size = vocabulary
    if multimodal := source.is_multimodal(config):
        _cut_towers(config)
    whole = multimodal and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    cls = (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if whole else MODEL_FOR_CAUSAL_LM_MAPPING)[type(config)]
    if multimodal and cls.config_class is type(config.get_text_config()):
        config = config.get_text_config()
    model = miniature.random_model(cls, config, towers=True)
    for name, buffer in source.stored_buffers(model).items():
        if name.endswith("bias"):
            buffer.normal_(0, 0.2, generator=torch.Generator().manual_seed(0))
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return cls


def _shallow(cls, settings):
    """With the fewest layers that leave every kind of layer in it."""
    deep = cls(**copy.deepcopy(settings))

    def kinds(config):
        text = config.get_text_config()
        return {kind for name in LAYER_LISTS for kind in getattr(text, name, None) or ()}

    for count in () if "num_hidden_layers" in settings else (3, 4, 6, 8):
        depth = {name: count for name in DEPTHS if name in vars(deep.get_text_config())}
        if source.is_multimodal(deep):
            depth = {"text_config": depth | settings.get("text_config", {})}
        with contextlib.suppress(Exception):
            if kinds(config := cls(**copy.deepcopy(settings) | depth)) == kinds(deep):
                return config
    return deep


def _cut_towers(config):
    for tower in (getattr(config, name) for name in config.sub_configs):
        if tower is not None and tower is not config.get_text_config():
            miniature.cut_in_place(tower)
            inner = getattr(tower, "hidden_size", None)
            widths = {"adapter_in_dim": inner, "adapter_input_size": inner}
            widths["adapter_out_dim"] = config.get_text_config().hidden_size
            vars(tower).update({name: width for name, width in widths.items() if name in vars(tower)})
            if not tower.to_dict().get("per_layer_config"):
                vars(tower).update({name: 2 for name in (*DEPTHS, "depth") if name in vars(tower)})


def load(cls, folder):
    model, report = cls.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], f"transformers finds no {sorted(report['missing_keys'])[0]}"
    return model.eval()


def logprobs(model, token_ids, start, by_prefix):
    """Of the tokens from `start` on. `by_prefix` gives each a pass of its own, over what a sampler had seen."""
    ids = torch.tensor([list(token_ids)], dtype=torch.long)
    if by_prefix:
        scores = torch.stack(
            [model(input_ids=ids[:, :end], use_cache=False).logits[0, -1] for end in range(start, ids.shape[1])]
        )
    else:
        scores = model(input_ids=ids[:, :-1], use_cache=False).logits[0, start - 1 :]
    return (scores / TEMPERATURE).log_softmax(-1).gather(-1, ids[0, start:, None])[:, 0]


def rows():
    """Shared prompts. Replies end before the miniature's window and rotary switch, cross them, or start past them."""
    draw, made = random.Random(0), []
    for prompt_length, replies in ((3, (1, 4, 17)), (miniature.SWITCH + 2, (2, 5))):
        prompt = draw.choices(range(32, 224), k=prompt_length)
        for length in replies:
            token_ids = np.array(prompt + draw.choices(range(32, 224), k=length), np.int32)
            mask = np.arange(len(token_ids)) >= prompt_length
            made.append(
                ranks.Row(
                    token_ids,
                    mask,
                    np.full(len(mask), SAMPLED, np.float32),
                    draw.gauss(),
                    str(len(made)),
                    draw.random(),
                )
            )
    for _ in range(2):  # later turns, which make a tree
        token_ids = np.array([*made[-1].token_ids[:-1], *draw.choices(range(32, 224), k=4)], np.int32)
        mask = np.arange(len(token_ids)) >= len(token_ids) - 2
        made.append(ranks.Row(token_ids, mask, np.full(len(mask), SAMPLED, np.float32), draw.gauss(), str(len(made))))
    return made


def _train(device, specs, folder):
    real, found = Optimiser.step, {}

    def recording(self, *args):
        parts = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in self.parameters.items()}
        report.setdefault("gradient", ranks.whole(self, parts))
        return real(self, *args)

    Optimiser.step = recording
    try:
        for name, spec in specs.items():
            report = found[name] = {}
            learner = Learner(spec, device)
            size = 4096 if learner.path.packs else 1
            ranks.step(learner, spec, rows(), size)
            learner.save(folder / f"checkpoint-{name}")
            report["shards"] = ranks.shards(learner)
            if spec.model.lora:  # a model that reads an adapted weight itself would differ from its merged copy
                report["mean"] = ranks.step(learner, spec, rows()[1:2], size)["logprob_gap"] + SAMPLED
    except Exception as error:
        torch.save({"error": f"{type(error).__name__}: {error}"[:300]}, folder / "error.pt")
        raise
    dist.barrier()
    return found


def _gradient_error(model, found, by_prefix):
    batch = rows()
    loss = 0
    for row in batch:
        loss -= 2 * row.advantage * logprobs(model, row.token_ids, int(row.loss_mask.argmax()), by_prefix).sum()
    (loss / sum(row.loss_mask.sum() for row in batch)).backward()
    expected = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    errors = [found.get(name, 0) - expected.get(name, 0) for name in found.keys() | expected.keys()]
    return float(ranks.flat(errors).norm() / ranks.flat(expected.values()).norm())


async def _sample(spec, shards):
    """From an engine that gets its weights as a replica does. Rows end at different times, and so are moved."""
    layout = loading.layout_of(source.skeleton(spec.model), "float32")
    assert covers([(offset, offset + len(data)) for offset, data in shards], layout.size)
    engine = EmbeddedEngine(loading.uninitialised(spec.model, torch.float32), layout)
    for offset, data in shards:
        engine.staging[offset : offset + len(data)] = data
    await engine.load()

    async def one(seed, length, new):
        prompt = random.Random(length).choices(range(32, 224), k=length)
        asked = GenerateRequest(token_ids=prompt, max_new_tokens=new, temperature=TEMPERATURE, top_p=1, seed=seed)
        pieces = [piece async for piece in engine.generate(asked)]
        return prompt, [piece.token_ids[0] for piece in pieces], [piece.logprobs[0] for piece in pieces]

    lengths = ((2, 2), (miniature.WINDOW - 2, 5), (miniature.SWITCH - 1, 4), (miniature.SWITCH - 1, 3))
    replies = asyncio.gather(*(one(seed, *each) for seed, each in enumerate(lengths)))
    await asyncio.wait([replies, running := asyncio.create_task(engine.run())], return_when=asyncio.FIRST_COMPLETED)
    engine.close()
    return running.result() if running.done() else replies.result()


def examine(folder, kind, count=2, **settings):
    """`count` is the number of trainer ranks."""
    try:
        cls = save(folder / "model", kind, **settings)
        reference = load(cls, folder / "model")
        assert logprobs(reference, rows()[2].token_ids, 1, by_prefix=False).isfinite().all()
    except Exception as error:
        return Result("not run", _brief(error))
    project = Project(folder, folder / "model")
    specs = {"full": project.job("training.learningRate=1e-4").spec, "lora": project.job("model.lora.rank=2").spec}
    try:
        skeleton = loading.checked_skeleton(specs["full"].model)
        StoredWeights(specs["full"].model, skeleton).check()
        ModelShape.of(skeleton)
    except InputError as error:
        return Result("refused", str(error).partition("cannot be trained: ")[2] or str(error))
    except Exception as error:
        return Result("crashed", _brief(error))
    try:
        return _compare(folder, specs, cls, reference, trial.path_of(skeleton), count)
    except Exception as error:
        in_rank = folder / "error.pt"
        return Result("crashed", torch.load(in_rank)["error"] if in_rank.exists() else _brief(error))


def _compare(folder, specs, cls, reference, path, count):
    reports = ranks.run(folder / "ranks", count, _train, specs, folder)
    by_prefix = "longrope" in reference.config.to_json_string()
    for name, parameter in source.skeleton(specs["full"].model).named_parameters():
        # Loading unfreezes what a model keeps fixed, such as a table of sines.
        reference.get_parameter(name).requires_grad_(parameter.requires_grad)
    if not (error := _gradient_error(reference, reports[0]["full"]["gradient"], by_prefix)) < MOST_GRADIENT_ERROR:
        return Result("wrong", f"the gradient is off by {error:.2g}")
    for name, spec in specs.items():
        export(spec.model, Saved(1, folder / f"checkpoint-{name}", 1, "float32"), folder / name, "float32")
        trained = load(cls, folder / name)
        if all(map(torch.equal, trained.parameters(), reference.parameters())):
            return Result("wrong", f"{name}: the export has not learnt")
        for buffer, first in source.stored_buffers(reference).items():
            if not torch.equal(trained.get_buffer(buffer), first):
                return Result("wrong", f"{name}: {buffer} has changed")
        if (mean := reports[0][name].get("mean")) is not None:
            row = rows()[1]
            expected = logprobs(trained, row.token_ids, int(row.loss_mask.argmax()), by_prefix=False).mean().item()
            if not abs(mean - expected) < MOST_LOGPROB_ERROR:
                return Result("wrong", f"{name}: the trainer differs from the export by {mean - expected:.2g}")
        shards = list(itertools.chain(*(report[name]["shards"] for report in reports)))
        for prompt, reply, found in asyncio.run(_sample(spec, shards)):
            with torch.no_grad():
                expected = logprobs(trained, prompt + reply, len(prompt), by_prefix=True)
            if not (error := float((torch.tensor(found) - expected).abs().max())) < MOST_LOGPROB_ERROR:
                return Result("wrong", f"{name}: log-probabilities are off by {error:.2g}")
    return Result("packed" if path.packs else "plain", "" if path.packs else str(path))


def _brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
