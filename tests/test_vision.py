"""Images in the trainer and the embedded engine, held to each model's own forward pass."""

import random

import numpy as np
import peft
import pytest
import torch
import transformers

from kuberl.errors import InputError
from kuberl.models import image_trial, loading, source, trial
from kuberl.models.processor import Processor
from kuberl.models.splice import Splice
from kuberl.spec.model import Model
from tests.support import ranks, tiny, vision
from tests.support.contract import Replica, serve_model
from tests.support.jobs import Project

KINDS = (*vision.KINDS, "qwen3_5")
A, B, TALL = vision.drawn(1), vision.drawn(2), vision.drawn(3, (20, 50), "JPEG")
# The trial's verdict, for a model that would otherwise be packed.
PLAIN = "from kuberl.models import trial\ntrial._try = lambda _: trial.Path(False)"


@pytest.fixture(autouse=True)
def _smolvlm_can_load(request):
    uses_it = "idefics3" in request.node.name or "bad_processor_arguments" in request.node.name
    if uses_it and getattr(transformers.Idefics3ImageProcessorPil, "is_dummy", False):
        pytest.skip("this transformers wants torchvision for SmolVLM's processor")


def row(folder, name, *turns):
    """Each turn is a given text, its images, and the length of the reply."""
    draw, token_ids, mask, files, starts = random.Random(name), [], [], [], []
    for text, own, length in turns:
        given = vision.tokens(folder, text, own)
        starts += [len(token_ids) + start for start in vision.placed(folder, given, own)["image_starts"]]
        # A model may sample the image's own token.
        token_ids += [*given, *[draw.randrange(20, tiny.VOCABULARY) for _ in range(length - 2)], vision.SLOT, 60]
        mask += [False] * len(given) + [True] * length
        files += own
    sampler = np.where(mask, -50, np.nan).astype(np.float32)
    shown = tuple(zip(files, starts, strict=True))
    return ranks.Row(np.array(token_ids, np.int32), np.array(mask), sampler, draw.gauss(), name, images=shown)


def batch(folder):
    """One image; another with the same ids; several; one from a tool, twice over; and none."""
    one, other = (("look\nIMAGE\nwhat is it?", [file], 4) for file in (A, B))
    return [
        row(folder, "0", one),
        row(folder, "1", one, ("tool: IMAGE.", [TALL], 3), ("again IMAGE", [B], 5)),
        row(folder, "2", one, ("tool: IMAGE.", [B], 6)),
        row(folder, "3", other),
        row(folder, "4", ("IMAGEIMAGE and IMAGE", [TALL, A, TALL], 5)),
        row(folder, "5", ("no picture", [], 3), ("IMAGE", [A], 2)),
        row(folder, "6", ("no picture", [], 7)),
    ]


def expected_gradients(folder, rows, spec, first):
    model = vision.plain(folder)
    if lora := spec.model.lora:
        targets = [name.partition(".lora_A")[0] for name in first if ".lora_A" in name]
        config = peft.LoraConfig(r=lora.rank, lora_alpha=2 * lora.rank, target_modules=targets)
        peft.inject_adapter_in_model(config, model).load_state_dict(first, strict=False)
    found = [vision.logprobs(model, r.token_ids, r.loss_mask, [file for file, _ in r.images]) for r in rows]
    # Every importance weight is at its cap of 2.
    loss = sum(-2 * r.advantage * each.sum() for r, each in zip(rows, found, strict=True)) / len(torch.cat(found))
    loss.backward()
    gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}
    return gradients, torch.cat(found).mean().item()


def cases(tmp_path, folder):
    def spec(training=(), algorithm=(), **model):
        project = Project(tmp_path, folder)
        algorithm = {"groupSize": 4, "groupsPerStep": 2, **dict(algorithm)}
        project.manifest(
            model={"name": str(folder), **model}, training={"steps": 1, **dict(training)}, algorithm=algorithm
        )
        return project.job().spec

    rows = batch(folder)
    return {
        "frozen": (spec(algorithm={"klCoefficient": 0.1}), rows, 60, 1),
        "vision": (spec(trainVision=True), rows, 4096, 1),
        "one rank has no image": (spec({"gradientCheckpointing": True}, trainVision=True), [rows[1], rows[6]], 4096, 1),
        "no rank has one": (spec(trainVision=True), rows[6:], 4096, 1),
        "lora": (spec(lora={"rank": 2}), rows, 4096, 1),
        "lora in the tower": (spec(lora={"rank": 2}, trainVision=True), rows, 60, 1),
    }


def on_the_plain_path(device, given):
    trial._try = lambda _: trial.Path(False)
    return ranks.gradients(device, given)


def assert_gradients_agree(folder, given, found):
    model = vision.plain(folder)
    outside = source.towers(model)
    tower = {name for name, each in model.named_parameters() if each in outside}
    for name, (spec, rows, *_) in given.items():
        (ours,) = found[name]["updates"]
        expected, mean = expected_gradients(folder, rows, spec, found[name]["first"])
        assert found[name]["metrics"][0]["logprob_gap"] == pytest.approx(50 + mean, abs=1e-4), name
        in_tower = [key for key in ours if key in tower or key.partition(".lora_")[0] + ".weight" in tower]
        assert bool(in_tower) == spec.model.train_vision, name
        for keys in filter(None, (list(ours), in_tower)):
            own, theirs = (ranks.flat(each[key] for key in keys) for each in (ours, expected))
            assert (own - theirs).norm() <= 1e-4 * theirs.norm(), name
            assert bool(theirs.norm()) == (keys is not in_tower or name != "no rank has one")


@pytest.mark.parametrize(
    "kind", [pytest.param(each, marks=[pytest.mark.exhaustive] * (each == "qwen2_5_vl")) for each in KINDS]
)
def test_gradients_are_those_of_plain_transformers(tmp_path, vision_models, kind):
    given = cases(tmp_path, vision_models[kind])
    found = ranks.run(tmp_path / "ranks", 2, ranks.gradients, given)
    assert_gradients_agree(vision_models[kind], given, found[0])
    for rank in found:
        # Though the frozen case has many micro-batches, and a reference.
        for name in ("frozen", "vision"):
            assert len(rank[name]["read"]) == len(set(rank[name]["read"])) > 0
    assert sorted(len(rank["one rank has no image"]["read"]) for rank in found) == [0, 3]


def test_gradients_on_the_plain_path(tmp_path, vision_models):
    given = {name: case for name, case in cases(tmp_path, vision_models["qwen3_vl"]).items() if "lora" not in name}
    found = ranks.run(tmp_path / "ranks", 2, on_the_plain_path, given)
    assert_gradients_agree(vision_models["qwen3_vl"], given, found[0])


@pytest.mark.parametrize(("kind", "patch"), [*((kind, "") for kind in KINDS), ("qwen3_vl", PLAIN)])
async def test_the_embedded_engine_samples_as_transformers_does(tmp_path, vision_models, kind, patch):
    models = [vision.plain(vision_models[kind]), vision.plain(vision.save(tmp_path / "second", kind, seed=1))]
    with serve_model(Project(tmp_path, vision_models[kind]), None, patch) as (mesh, address):
        await vision.check_sampling(Replica(mesh, address, models), vision_models[kind], models)


def try_images(folder, **settings):
    model = Model.model_validate({"name": str(folder), **settings})
    skeleton = loading.checked_skeleton(model)
    assert trial.path_of(skeleton).packs
    image_trial.check_before_loading(skeleton, Processor(model))


@pytest.mark.parametrize(
    ("kind", "method", "broken", "found"),
    [
        ("qwen2_5_vl", "_positions", lambda self, axes: self._packed.positions.repeat(axes, 1), "position_ids"),
        ("idefics3", "embedded", lambda self, of_tokens: of_tokens, "inputs_embeds"),
        ("gemma3", "attention", lambda self, causal: causal, "has a mask"),
    ],
)
def test_the_trial_finds_wrong_splicing_before_any_weights_load(
    vision_models, monkeypatch, kind, method, broken, found
):
    try_images(vision_models[kind])
    monkeypatch.setattr(Splice, method, broken)
    with pytest.raises(InputError, match=f"{kind} cannot be trained on images: .*{found}"):
        try_images(vision_models[kind])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"do_image_spliting": False}, "processorArgs.do_image_spliting: .* did you mean 'do_image_splitting'"),
        ({"return_tensors": "np"}, "processorArgs.return_tensors: is no setting"),
        ({"image_seq_len": 5}, "processorArgs: the processor does not fit the vision tower"),
        ({"size": "large"}, "processorArgs: "),
    ],
)
def test_bad_processor_arguments_are_named(vision_models, arguments, message):
    with pytest.raises(InputError, match=message):
        try_images(vision_models["idefics3"], processorArgs=arguments)


@pytest.mark.parametrize(
    ("kind", "arguments", "slots"),
    [
        ("idefics3", {}, 20),
        ("idefics3", {"do_image_splitting": False}, 4),
        ("idefics3", {"do_image_splitting": False, "max_image_size": {"longest_edge": 8}, "image_seq_len": 1}, 1),
        ("qwen2_5_vl", {}, 15),
        ("qwen2_5_vl", {"max_pixels": 256}, 2),
    ],
)
def test_processor_arguments_take_effect(vision_models, kind, arguments, slots):
    try_images(vision_models[kind], processorArgs=arguments)
    model = Model.model_validate({"name": str(vision_models[kind]), "processorArgs": arguments})
    assert Processor(model).slots_for(40, 24) == slots


@pytest.mark.parametrize("setting", [{"trainVision": True}, {"processorArgs": {"max_pixels": 1}}])
def test_settings_for_images_are_refused_for_a_text_only_model(tmp_path, setting):
    with pytest.raises(InputError, match=f"spec.model.{next(iter(setting))}: has no effect"):
        source.skeleton(Model.model_validate({"name": str(tiny.save(tmp_path)), **setting}))
