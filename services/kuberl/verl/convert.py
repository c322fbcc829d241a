"""From a verl job to a manifest that means the same. The defaults here are verl's."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from kuberl.errors import InputError
from kuberl.spec import document, manifest
from kuberl.spec.services import Parallelism
from kuberl.verl import key_table
from kuberl.verl.algorithm import Section, algorithm, training
from kuberl.verl.config import Config
from kuberl.verl.key_table import ACTOR, MODEL, ROLLOUT

_NO_FUNCTION = (
    "is not given, and verl's own scorer cannot be installed beside KubeRL. Its files run unchanged: give "
    "custom_reward_function.path=VERL/verl/utils/reward_score/gsm8k.py (or math_reward.py, or math_dapo.py) "
    "after the file's name"
)


def convert(path: Path, overrides: Sequence[str]) -> tuple[str, str]:
    """The manifest, and what its reader should know."""
    config = Config(path, overrides)
    for key, (allowed, why) in key_table.FIXED.items():
        config.expect(key, allowed, why)
    reward = _reward(config)
    longest = config.size("data.max_response_length", 512)
    config.expect(f"{ROLLOUT}.response_length", [longest], "set data.max_response_length alone")
    spec: Section = {"model": _model(config), "tasks": _tasks(config, "train", reward)}
    spec |= {
        "evaluation": _evaluation(config, reward),
        "algorithm": algorithm(config, reward["python"].rpartition(":")[2], longest),
        "sampling": {"temperature": config.get(f"{ROLLOUT}.temperature", 1.0), "maxNewTokens": longest},
        "training": training(config),
        "checkpoint": _positive(config, everySteps="trainer.save_freq", keep="trainer.max_actor_ckpt_to_keep"),
        "tracking": _tracking(config),
        **_roles(config),
    }
    if len(spec["tasks"]) > 1 and "steps" in spec["training"]:
        config.refuse("trainer.total_training_steps", "with several files it would change their mix; use total_epochs")
    name = _name(config.label("trainer.experiment_name", path.stem), 40, r"[^a-z0-9]+")
    job = {"apiVersion": "kuberl.dev/v1alpha1", "kind": "RLJob", "metadata": {"name": name}}
    job["spec"] = {key: value for key, value in spec.items() if value}

    _settle_the_rest(config)
    if config.refusals:
        raise InputError("\n  ".join(["no manifest would mean the same:", *dict.fromkeys(config.refusals)]))
    manifest.validate(job, {(): f"{path}: as a manifest"})
    return document.dump(job), _notes(config)


def _settle_the_rest(config: Config) -> None:
    for key in config.unread():
        if why := key_table.why_harmless(key):
            config.drop(key, why)
        elif not config.resolved(key):
            config.drop(key, "it is off")
        else:
            config.refuse(
                key, f"this key is not known, and may matter; if it does not, give '~{key}' after the file's name"
            )


def _notes(config: Config) -> str:
    by_reason = defaultdict(list)
    lines = []
    for key, why in config.dropped.items():
        by_reason[why].append(key)
    for why, keys in by_reason.items():
        lines += [f"Dropped, since {why}:", *(f"  {key}" for key in keys)]
    lines += config.caveats
    lines.append("The GPUs are divided between trainer and rollout. `kuberl check` estimates whether each has room.")
    return "\n".join([*lines, "Relative paths now start at the manifest's folder. docs/verl.md lists what differs."])


def _name(text: str, most: int, unwanted: str) -> str:
    name = re.sub(unwanted, "-", text.lower()).strip("-_.")
    return (name if name[:1].isalpha() else f"verl-{name}")[:most].rstrip("-")


def _positive(config: Config, **keys: str) -> Section:
    return {name: value for name, key in keys.items() if (value := config.get(key, -1)) > 0}


def _model(config: Config) -> Section:
    if not (name := config.get(f"{MODEL}.path", "")) and not config.values.get(f"{MODEL}.path"):
        config.refuse(f"{MODEL}.path", "is required")
    section = {
        "name": name,
        "chatTemplate": config.get(f"{MODEL}.custom_chat_template", ""),
        "templateArgs": config.under("data.apply_chat_template_kwargs"),
        "trustRemoteCode": config.get(f"{MODEL}.trust_remote_code", False),
    }
    if _has_images(config):
        section["trainVision"] = not config.get(f"{ACTOR}.freeze_vision_tower", False)
        section["processorArgs"] = config.under("data.mm_processor_kwargs")
    if (rank := config.get(f"{MODEL}.lora_rank", 0)) > 0:
        targets = config.get(f"{MODEL}.target_modules", ["all-linear"])
        section["lora"] = {"rank": rank, "alpha": config.get(f"{MODEL}.lora_alpha", 16.0)}
        section["lora"] |= {} if targets == ["all-linear"] else {"targets": targets}
    return {key: value for key, value in section.items() if value}


def _has_images(config: Config) -> bool:
    """A whole configuration has data.image_key even for text, so the data has the last word if it is here."""
    column = config.get("data.image_key", "images")
    for file in config.get("data.train_files", []):
        with contextlib.suppress(ImportError, OSError, ValueError):
            import pyarrow.parquet as pq

            return column in pq.read_schema(Path(str(file)).expanduser()).names
    return "data.image_key" in config.values and (column != "images" or "data.video_key" not in config.values)


def _reward(config: Config) -> Section:
    own = config.spelling("custom_reward_function.path", "reward.custom_reward_function.path").removesuffix(".path")
    path = config.get(f"{own}.path", "")
    name = config.get(f"{own}.name", "compute_score")
    config.drop(f"{'' if own.startswith('reward.') else 'reward.'}custom_reward_function.name", "it has no path")
    if not config.values.get(f"{own}.path"):
        config.refuse(f"{own}.path", _NO_FUNCTION)
    source = path.removeprefix("file://").removeprefix("pkg://")
    source = source.replace("/", ".") if path.startswith("pkg://") else source
    args = config.under(f"{own}.reward_kwargs") if path else {}
    if config.reward_manager() == "batch":
        args = config.under("reward_model.reward_kwargs") | args
    for section in ("reward_model", "reward"):
        config.expect(f"{section}.sandbox_fusion.url", [], "use the built-in `code` reward; see docs/tasks.md")
    # verl puts no limit on a grading.
    return {"python": f"{source}:{name}", "timeoutSeconds": 600} | ({"args": args} if args else {})


def _tasks(config: Config, split: str, reward: Section) -> list[Section]:
    """One for each file."""
    if not (files := config.get(f"data.{split}_files", [])) and not config.values.get(f"data.{split}_files"):
        config.refuse(f"data.{split}_files", "is required")
    data = {"promptField": config.get("data.prompt_key", "prompt"), "answerField": "reward_model.ground_truth"}
    if (column := config.get("data.image_key", "images")) != "images":
        data["imageField"] = column
    data["maxPromptTokens"] = config.size("data.max_prompt_length", 512)
    config.expect(f"{ROLLOUT}.prompt_length", [data["maxPromptTokens"]], "set data.max_prompt_length alone")
    if config.get("data.filter_overlong_prompts", False):
        data["overlong"] = "skip"
        config.drop("data.truncation", "longer prompts are skipped")
    else:
        config.expect("data.truncation", ["error"], "prompts are never cut; give data.filter_overlong_prompts=True")
    names = [_name(f"{Path(str(file)).parent.name}-{Path(str(file)).stem}", 56, r"[^a-z0-9_.]+") for file in files]
    names = [f"{name}-{index}" if names.count(name) > 1 else name for index, name in enumerate(names)]
    return [
        {"name": name, "data": {"path": file, **data}, "rewards": [reward]}
        for name, file in zip(names, files, strict=True)
    ]


def _evaluation(config: Config, reward: Section) -> Section:
    section = _positive(config, everySteps="trainer.test_freq")
    before = config.get("trainer.val_before_train", True)
    if not (config.values.get("data.val_files") and (section or before)):
        config.drop("data.val_files", "the job never evaluates")
        return {}
    if not before:
        config.drop("trainer.val_before_train", "step 0 is always evaluated")
    chosen = f"{ROLLOUT}.val_kwargs"
    # verl's asynchronous engines go by the temperature, whatever do_sample says.
    if temperature := config.get(f"{chosen}.temperature", 0.0):
        config.expect(f"{chosen}.top_k", [-1, 0], "an evaluation has topP, and no top-k")
        section |= {"temperature": temperature, "topP": config.get(f"{chosen}.top_p", 1.0)}
        section["samples"] = config.size(f"{chosen}.n", 1)
    config.drop(f"{chosen}.do_sample", "the temperature says whether an evaluation samples")
    return section | {"tasks": _tasks(config, "val", reward)}


def _tracking(config: Config) -> Section:
    loggers = config.get("trainer.logger", [])
    if others := [str(each) for each in loggers if each not in ("console", "wandb", "tensorboard")]:
        config.drop("trainer.logger", f"there is no tracker for {', '.join(others)}; any others are kept")
    section: Section = {"tensorboard": True} if "tensorboard" in loggers else {}
    return section | (
        {"wandb": {"project": config.label("trainer.project_name", "verl_examples")}} if "wandb" in loggers else {}
    )


def _roles(config: Config) -> Section:
    """verl takes turns on all its GPUs. Here half train, and half generate."""
    nodes = config.size("trainer.nnodes", 1)
    each = config.size("trainer.n_gpus_per_node", 8)
    trainer = {"replicas": nodes // 2, "gpus": each} if nodes > 1 else {"replicas": 1, "gpus": max(each // 2, 1)}
    left = max(nodes * each - trainer["replicas"] * trainer["gpus"], 1)
    parallel = config.size(f"{ROLLOUT}.tensor_model_parallel_size", 2)
    while parallel > min(left, each):
        parallel //= 2
    layout = _parallelism(config, trainer["replicas"] * trainer["gpus"])
    return {"trainer": trainer | layout, "rollout": {"replicas": left // parallel, "gpus": parallel}}


def _parallelism(config: Config, ranks: int) -> Section:
    """The actor's. Here the reference and the critic have the same."""

    def size(key: str, default: int) -> int:
        """One that only running the script could tell is dropped, since a layout changes no result."""
        is_known = isinstance(config.resolved(f"{ACTOR}.{key}"), int)
        return int(config.get(f"{ACTOR}.{key}", default)) if is_known else default

    asked = {name: max(1, *(size(key, 1) for key in keys)) for name, keys in key_table.LAYOUT.items()}
    if (sharded_over := size("fsdp_config.fsdp_size", -1)) > 0 and not ranks % sharded_over:
        asked["replicate"] = ranks // sharded_over
    fitted = Parallelism(**asked).within(ranks).model_dump()
    for name in (name for name in asked if fitted[name] != asked[name]):
        config.caveats.append(
            f"With {ranks} ranks for the trainer, parallelism.{name} is {fitted[name]}, not {asked[name]}."
        )
    config.drop(f"{ACTOR}.megatron.pipeline_model_parallel_size", "FSDP divides the layers' weights, with no pipeline")
    return {"parallelism": layout} if (layout := {name: size for name, size in fitted.items() if size > 1}) else {}
