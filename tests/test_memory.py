"""The memory plan: its choices, its estimates against what autograd really keeps, and the commands that show it."""

import dataclasses
import functools
import random
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

from kuberl import host
from kuberl.errors import InputError
from kuberl.launch import fit
from kuberl.memory import needs, report
from kuberl.memory.hardware import Hardware
from kuberl.memory.needs import GIB
from kuberl.memory.plan import Problem, plan, total
from kuberl.memory.shape import Lengths, ModelShape
from kuberl.models import forward, loading, source
from kuberl.models.attention import Packed, PrefixGroup
from kuberl.rollout import main as rollout
from kuberl.spec import manifest
from kuberl.spec.model import Model
from kuberl.trainer import main as trainer
from kuberl.trainer.gang import Gang, Rank
from tests.support import flash, shapes, tiny
from tests.support.jobs import pretend_gpus
from tests.support.services import Mesh

RECIPE = Path(__file__).parents[1] / "examples/gsm8k/job.yaml"
ONE_EACH = ("trainer.gpus=1", "rollout.replicas=1", "broadcast=null")


@functools.cache
def shape_of(name):
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(shapes.config(name))
    return ModelShape.of(skeleton)


def problem(name, gibibytes, *settings, shared=False, lengths=(1536, 1536), paged=True, **host):
    card = int(gibibytes * GIB)
    spec = manifest.load(RECIPE, [*ONE_EACH, *settings]).spec
    return Problem(shape_of(name), spec, Lengths(*lengths), Hardware(card, card, shared, **host), paged)


# The smaller of each pair is what a card that is sold as the larger reports.
@pytest.mark.parametrize(("gibibytes", "lora"), [(48, False), (44.4, False), (24, True), (22, True)])
@pytest.mark.parametrize("vllm", [True, False])
def test_the_readmes_model_shares_one_card_without_offloading(gibibytes, lora, vllm):
    made = plan(problem("Qwen2.5-1.5B", gibibytes, *["model.lora={}"] * lora, shared=True, paged=vllm))
    assert made.fits and not made.trainer.settings.offload
    assert total(made.trainer.device) + total(made.replica.device) <= 0.9 * gibibytes * GIB
    assert made.trainer.settings.micro_batch_tokens >= 2048 and made.replica.cache_tokens >= 32 * 1536


def test_a_smaller_card_costs_speed_step_by_step():
    def chosen(gibibytes):
        settings = plan(problem("Qwen2.5-7B", gibibytes, "trainer.gpus=8")).trainer.settings
        return settings.keeps_gathered, settings.gradient_checkpointing, settings.offload

    assert [chosen(size) for size in (141, 64, 32, 16)] == [
        (True, False, False),
        (False, False, False),
        (False, True, False),
        (False, True, True),
    ]


@pytest.mark.parametrize("seed", range(150))
def test_any_plan_keeps_what_was_set_and_stays_within_its_card(seed):
    draw = random.Random(seed)
    options = {
        "training.maxTokensPerMicroBatch": [512, 9000],
        "training.gradientCheckpointing": ["true", "false"],
        "trainer.offload": ["true", "false"],
        "model.lora.rank": [8, 64],
        "algorithm.name": ["ppo"],
        "algorithm.klCoefficient": [0.1],
        "rollout.engineArgs.gpu_memory_utilization": [0.3, 0.85],
        "rollout.engineArgs.kv_cache_memory_bytes": [4 * GIB],
        "rollout.engineArgs.max_model_len": [40_000],
    }
    settings = [f"{key}={draw.choice(values)}" for key, values in options.items() if draw.random() < 0.2]
    if not (shared := draw.random() < 0.4):
        settings += [f"trainer.gpus={draw.choice([1, 2, 8])}", f"rollout.gpus={draw.choice([1, 2, 4])}"]
    lengths, size = draw.choice([(300, 300), (4096, 4096), (2000, 32768)]), draw.choice([16, 24, 48, 80, 141])
    asked = problem(draw.choice(list(shapes.SHAPES)), size, *settings, shared=shared, lengths=lengths)
    made, spec = plan(asked), asked.spec

    chosen = made.trainer.settings
    assert spec.training.max_tokens_per_micro_batch in (None, chosen.micro_batch_tokens)
    assert spec.training.gradient_checkpointing in (None, chosen.gradient_checkpointing)
    assert spec.trainer.offload in (None, chosen.offload)
    assert not made.replica.engine_args.keys() & spec.rollout.engine_args.keys()
    arguments = spec.rollout.engine_args | made.replica.engine_args
    assert arguments["max_model_len"] >= lengths[1]
    if shared:
        assert "kv_cache_memory_bytes" in arguments, "or vLLM would go by what is free as it starts"
    if made.fits:
        peaks = [total(made.trainer.device), total(made.replica.device)]
        assert (sum(peaks) if shared else max(peaks)) <= size * GIB
        assert plan(dataclasses.replace(asked, hardware=Hardware(2 * size * GIB, 2 * size * GIB, shared))).fits
    else:
        assert "the job does not fit" in report.refusal(asked, made)
    if made.fits and shared:
        assert peaks[0] + arguments["gpu_memory_utilization"] * size * GIB <= size * GIB, (
            "vLLM checks this much is free"
        )


@pytest.mark.parametrize(
    ("name", "gibibytes", "settings", "options", "cures"),
    [
        ("Qwen2.5-1.5B", 24, ["trainer.offload=false"], {"shared": True}, ["lora", "trainer.offload", "2 for the"]),
        ("Qwen2.5-7B", 48, [], {"host": 64 * GIB}, ["model.lora", "GiB of host memory", "4 for the trainer"]),
        ("Qwen2.5-32B", 48, ["trainer.gpus=8", "trainer.replicas=4"], {}, ["2 for each replica"]),
        ("Qwen3-0.6B", 24, [], {"lengths": (2000, 262_144)}, ["2 for each replica", "sequences of at most 1"]),
        ("Qwen2.5-1.5B", 80, ["training.maxTokensPerMicroBatch=500000"], {}, ["maxTokensPer", "4 for", "512"]),
        (
            "Qwen2.5-1.5B",
            24,
            ["rollout.engineArgs.gpu_memory_utilization=0.85"],
            {"shared": True},
            ["model.lora", "remove rollout.engineArgs.gpu_memory_utilization", "a second GPU"],
        ),
    ],
)
def test_a_refusal_gives_the_figures_and_what_would_help(name, gibibytes, settings, options, cures):
    with pytest.raises(InputError, match=rf"(?s)of {gibibytes}\.0 GiB.*GiB on each GPU") as refused:
        report.require_fit(problem(name, gibibytes, *settings, **options), proven=False, warn=print)
    listed = [line for line in str(refused.value).splitlines() if line.startswith("  - ")]
    assert len(listed) == len(cures) and all(cure in line for cure, line in zip(cures, listed, strict=True)), listed


@pytest.mark.parametrize(("example", "name"), [("dense-32b", "Qwen2.5-32B"), ("experts-30b", "Qwen3-30B-A3B")])
def test_the_large_examples_fit_and_gain_from_their_layouts(example, name):
    def planned(*settings):
        spec = manifest.load(RECIPE.parents[1] / f"large-models/{example}.yaml", settings).spec
        lengths = Lengths(*[spec.sampling.max_new_tokens + 512] * 2)
        return plan(Problem(shape_of(name), spec, lengths, Hardware(80 * GIB, 80 * GIB), paged=True))

    assert planned().fits and not planned().trainer.settings.offload
    leanest = ("training.maxTokensPerMicroBatch=256", "training.gradientCheckpointing=true", "trainer.offload=true")
    assert total(planned(*leanest).trainer.device) < total(planned(*leanest, "trainer.parallelism={}").trainer.device)


@pytest.mark.parametrize(("host", "buckets"), [(256, False), (64, True)])
def test_a_replica_takes_buckets_if_its_host_has_no_room_for_the_model(host, buckets):
    made = plan(problem("Qwen2.5-32B", 80, "rollout.gpus=2", host=host * GIB)).replica
    assert made.buckets == buckets and made.host < host * GIB


def test_a_refusal_offers_context_parallelism():
    long = problem("Qwen2.5-7B", 48, "trainer.gpus=8", "rollout.gpus=4", lengths=(200_000, 200_000))
    assert "trainer.parallelism.context: " in report.refusal(long, plan(long))


def test_episodes_that_could_fill_the_context_force_no_offload():
    asked = problem("Qwen2.5-1.5B", 40, lengths=(1500, 131_072))
    made = plan(asked)
    assert made.fits and made.trainer.settings.gradient_checkpointing and not made.trainer.settings.offload
    assert "more than 1,500 tokens may not fit" in report.describe(asked, made, "trainer")[-1]


def test_the_cache_of_a_shared_card_shrinks_before_long_episodes_are_given_up():
    made = plan(problem("Qwen2.5-1.5B", 48, shared=True, lengths=(1024, 16_384)))
    assert (made.trainer.longest, made.trainer.settings.offload) == (16_384, False)


def test_offload_is_chosen_only_where_the_host_holds_every_role_that_is_on_it():
    def fits(gibibytes, local):
        return plan(problem("Qwen2.5-1.5B", 24, shared=True, host=gibibytes * GIB, local=local)).fits

    assert (fits(40, local=False), fits(40, local=True), fits(64, local=True)) == (True, False, True)


def test_pinned_memory_is_counted_as_torch_rounds_it():
    """Qwen2.5-7B's MLP matrices are 259 MiB in float32, so each takes 512."""
    offloaded = plan(problem("Qwen2.5-7B", 48)).trainer
    assert offloaded.settings.offload and offloaded.host > 16 * shape_of("Qwen2.5-7B").parameters + 75 * GIB


def test_a_job_with_large_groups_and_the_former_defaults_is_not_refused():
    former = ["training.maxTokensPerMicroBatch=4096", "training.gradientCheckpointing=false", "trainer.offload=false"]
    assert plan(problem("Qwen3-0.6B", 40, *former, "algorithm.groupSize=64")).fits


def test_a_model_with_a_size_for_each_layer_is_planned_for_the_largest():
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(AutoConfig.for_model("gemma3n_text"))
    assert ModelShape.of(skeleton).mlp == max(skeleton.config.intermediate_size)


class KeepsOnlyItsInput(torch.autograd.Function):
    """As a GPU's fused norm does. The CPU's is made of several operations."""

    @staticmethod
    def forward(context, inputs):
        context.save_for_backward(inputs)
        return inputs.clone()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("qwen3", {}),
        ("qwen3", {"num_key_value_heads": 4}),
        ("gemma3_text", {}),
        ("gemma2", {"attn_logit_softcapping": 30.0}),
        ("qwen3_moe", tiny.EXPERTS | {"moe_intermediate_size": 128}),
    ],
)
def test_the_estimate_bounds_what_a_block_keeps_for_the_backward_pass(tmp_path, monkeypatch, kind, settings):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4, "num_hidden_layers": 1}
    model = Model(name=str(tiny.save(tmp_path, kind, **sizes | settings)))
    built, shape, kept = loading.pretrained(model, torch.bfloat16), ModelShape.of(source.skeleton(model)), {}
    flash.pretend(monkeypatch.setattr)
    monkeypatch.setattr(forward, "_rms_norm", lambda _, inputs: KeepsOnlyItsInput.apply(inputs))
    forward.fuse_norms(built)
    weights = {each.untyped_storage().data_ptr() for each in built.parameters()}

    def keep(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            kept[storage.data_ptr()] = storage
        return tensor

    def watched(*args, **kwargs):
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            return unwatched(*args, **kwargs)

    (block,) = forward.blocks(built)
    unwatched, block.forward = block.forward, watched
    # Short replies to a long prompt make the most copies of its keys.
    packed = Packed([PrefixGroup(120, (1,) * 8)], torch.device("cpu"))
    forward.hidden_states(built, torch.arange(128), packed.positions, packed)
    measured = sum(storage.nbytes() for storage in kept.values()) / 128
    estimate = needs.kept_by_a_block(shape, manifest.load(RECIPE).spec, longest=128, keys_per_token=9)
    assert measured <= estimate <= 1.5 * measured


@pytest.fixture
def weightless(project):
    """A job on a model that has no weights to load."""
    project.model = project.folder / "model"
    shapes.config("Qwen2.5-1.5B").save_pretrained(project.model)
    tiny.tokenizer().save_pretrained(project.model)
    project.manifest(trainer={"gpus": 1}, rollout={"gpus": 1}, algorithm={}, sampling={"maxNewTokens": 1000})
    return project


def test_check_shows_the_plan_or_refuses(weightless):
    shown = weightless.kuberl("check", "job.yaml", "--gpu-memory=48GB").stdout
    apart, together = shown.split("with one such GPU")
    assert "on GPUs of 48.0 GiB, with sequences of 1,022 tokens" in apart and "gradientCheckpointing false" in apart
    assert "gradientCheckpointing true" in together and "max_model_len 1022, kv_cache_memory_bytes" in together
    refused = weightless.kuberl("check", "job.yaml", "--gpu-memory=24Gi", "--set=trainer.offload=false", status=2)
    assert "job.yaml: spec.trainer.gpus: the job does not fit" in refused.stderr and "model.lora" in refused.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--gpu-memory=24"], "with its unit, as in 24Gi"),
        (["--gpu-memory=0Gi"], "not the size of a GPU"),
        (["--gpu-memory=24Gi", "--set=trainer=null", "--set=rollout=null"], "asks for no GPU"),
        (["--set=rollout.engineArgs.quantization=fp8"], "engineArgs.quantization: a quantised engine"),
        (["--set=rollout.engineArgs.pipeline_parallel_size=2"], "engineArgs.pipeline_parallel_size: "),
    ],
)
def test_check_refuses(weightless, arguments, cause):
    assert cause in weightless.kuberl("check", "job.yaml", *arguments, status=2).stderr


def test_run_refuses_by_the_real_card_before_it_starts_anything(weightless):
    weightless.patch = pretend_gpus(1, 8)
    assert "trainer and replica share a GPU of 8.0 GiB" in weightless.train(status=2).stderr
    assert not weightless.run.exists()


def test_a_run_that_has_taken_steps_is_only_warned():
    warnings = []
    made = report.require_fit(problem("Qwen2.5-32B", 24), proven=True, warn=warnings.append)
    assert made.trainer.settings.offload and "The run goes on" in warnings[0]


def test_a_run_whose_gpu_memory_utilization_was_set_aside_on_a_shared_card_goes_on_without_it():
    settings, warnings = ["rollout.engineArgs.gpu_memory_utilization=0.85", "trainer.offload=false"], []
    made = report.require_fit(problem("Qwen2.5-1.5B", 48, *settings, shared=True), proven=True, warn=warnings.append)
    assert made.fits and made.replica.engine_args["gpu_memory_utilization"] < 0.3 and "without it" in warnings[0]


def test_a_finished_run_that_recorded_the_former_defaults_is_still_complete(project):
    project.manifest(training={"steps": 1})
    project.train(
        "training.maxTokensPerMicroBatch=4096", "training.gradientCheckpointing=false", "trainer.offload=false"
    )
    shutil.rmtree(project.run / "logs")
    assert "is complete" in project.train().stderr and not (project.run / "logs").exists()


def test_each_role_gets_the_cards_that_the_launcher_hands_it():
    spec = manifest.load(RECIPE, ["rollout.replicas=2"]).spec
    assert fit.hardware(spec, [80, 40, 8, 24, 48], 7) == Hardware(40, 24, False, 7, local=True)
    assert fit.hardware(fit.fit(spec, 1, 2).spec, [48], 7) == Hardware(48, 48, True, 7, local=True)


async def test_trainer_and_replica_divide_a_shared_card_without_hearing_from_each_other(weightless, monkeypatch):
    spec, mesh, shares = weightless.job("rollout.engine=transformers").spec, Mesh(weightless.folder / "mesh"), []
    monkeypatch.setattr(host, "gpu_memory", lambda index: 48 * GIB)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda share, index: shares.append(share))
    (gang := Gang(Rank("", 0, 1, torch.device("cpu")))).join(dist.HashStore())
    around = Hardware(shared=True, local=True)
    try:
        with mesh.telling_lengths(1000):
            replica = await rollout._plan(mesh.node("rollout"), spec, source.skeleton(spec.model), "train", around)
            settings = await trainer._plan(mesh.node("trainer"), spec, gang, around, False)
    finally:
        dist.destroy_process_group()
    hardware = Hardware(48 * GIB, 48 * GIB, True)
    whole = plan(Problem(shape_of("Qwen2.5-1.5B"), spec, Lengths(1000, 1000), hardware, paged=False))
    assert (settings, replica) == (whole.trainer.settings, whole.replica)
    assert sum(shares) * 48 * GIB + 2 * needs.CUDA_RUNTIME == pytest.approx(48 * GIB)
    assert shares[0] * 48 * GIB > total(replica.device) and shares[1] * 48 * GIB > total(whole.trainer.device)


def test_sglang_is_planned_under_its_own_names():
    ours = plan(problem("Qwen2.5-1.5B", 24, "rollout.engine=sglang")).replica
    theirs = plan(problem("Qwen2.5-1.5B", 24)).replica
    assert ours.engine_args["max_total_tokens"] == theirs.cache_tokens and ours.engine_args["context_length"] == 1536
    assert not ours.engine_args.keys() & theirs.engine_args.keys()
    given = plan(problem("Qwen2.5-1.5B", 24, "rollout.engine=sglang", "rollout.engineArgs={max_total_tokens: 5000}"))
    assert given.replica.cache_tokens == 5000 and "max_total_tokens" not in given.replica.engine_args
