"""From a verl job to a manifest that means the same. The defaults here are verl's."""

import copy
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from kuberl.errors import InputError
from kuberl.spec import document, manifest
from kuberl.spec.services import Parallelism
from kuberl.verl import data_files, key_table, multi_turn, rewards
from kuberl.verl.algorithm import Section, algorithm, training
from kuberl.verl.config import Config
from kuberl.verl.key_table import ACTOR, MODEL, ROLLOUT


def convert(path: Path, overrides: Sequence[str]) -> tuple[str, str]:
    """The manifest, and what its reader should know."""
    config = Config(path, overrides)
    for key, (allowed, why) in key_table.FIXED.items():
        config.expect(key, allowed, why)
    reward = rewards.reward(config)
    longest = config.size("data.max_response_length", 512)
    config.expect(f"{ROLLOUT}.response_length", [longest], "set data.max_response_length alone")
    spec: Section = {"model": _model(config), "tasks": _tasks(config, "train", reward)}
    spec |= {
        "evaluation": _evaluation(config, reward),
        "algorithm": algorithm(config, reward.get("python", "model").rpartition(":")[2], longest),
        "sampling": {"temperature": config.get(f"{ROLLOUT}.temperature", 1.0), "maxNewTokens": longest},
        "training": training(config),
        "checkpoint": _positive(config, everySteps="trainer.save_freq", keep="trainer.max_actor_ckpt_to_keep"),
        "tracking": _tracking(config),
        **_roles(config, has_reward_model="model" in reward),
    }
    if turns := multi_turn.of_task(config, longest):
        for task in (*spec["tasks"], *spec["evaluation"].get("tasks", ())):
            task |= copy.deepcopy(turns)
        spec["sampling"]["maxResponseTokens"] = longest
        spec["model"] |= {"toolParser": multi_turn.tool_parser(config)} if "tools" in turns else {}
        spec["code"] = {"include": files} if (files := multi_turn.own_files(turns)) else {}
    if teachers := {task["teacher"]["name"] for task in spec["tasks"] if "teacher" in task}:
        spec["teacher"] = rewards.teacher_role(config, len(teachers))
    if len(spec["tasks"]) > 1 and not config.get("data.shuffle", True):
        config.differ("data.shuffle", "each file is read in order, but the files are mixed, not read one after another")
    if config.resolved("trainer.resume_mode") == "resume_path":
        config.refuse("trainer.resume_from_path", "merge that checkpoint into a model folder, and give it as the model")
    config.drop("trainer.resume_from_path", "verl too reads it only with resume_mode=resume_path")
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
        value = config.resolved(key)
        if (how := key_table.how_it_differs(key, value)) is not None:
            config.differ(key, how)
        elif why := key_table.why_harmless(key):
            config.drop(key, why)
        elif value in (None, "", []):
            config.drop(key, "it is not set")
        elif not value:
            config.differ(key, f"this key is not known. If {value} is not verl's default, training may differ")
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
    if config.differences:
        lines += [
            "Not kept, so training differs from verl's:",
            *(f"  {key}: {how}." for key, how in config.differences.items()),
        ]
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
        if re.fullmatch(r"(\.\*)?(visual|vision\w*)(\.\*)?", str(config.values.get(f"{MODEL}.exclude_modules"))):
            section["trainVision"] = not config.get(f"{MODEL}.exclude_modules", "")
    return {key: value for key, value in section.items() if value}


def _has_images(config: Config) -> bool:
    """A whole configuration has data.image_key even for text, so the data has the last word if it is here."""
    column = config.get("data.image_key", "images")
    for file in config.get("data.train_files", []):
        if (columns := data_files.columns(file)) is not None:
            return column in columns
    return "data.image_key" in config.values and (column != "images" or "data.video_key" not in config.values)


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
    elif config.get("data.truncation", "error") != "error":
        data["overlong"] = "skip"
        config.differ("data.truncation", "a longer prompt is skipped and not cut; `kuberl check` counts those")
    if split == "train" and not config.get("data.shuffle", True):
        data["shuffle"] = False

    def scoring(file: str) -> Section:
        if split == "train":
            return {"rewards": [reward]} | rewards.teacher_of(config, file)
        return {"rewards": rewards.held_out(config, file, reward)}

    names = [_name(f"{Path(str(file)).parent.name}-{Path(str(file)).stem}", 56, r"[^a-z0-9_.]+") for file in files]
    names = [f"{name}-{index}" if names.count(name) > 1 else name for index, name in enumerate(names)]
    return [
        {"name": name, "data": {"path": file, **data}} | scoring(file) for name, file in zip(names, files, strict=True)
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
    else:
        config.drop(chosen, "at temperature 0 an evaluation is greedy")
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


def _roles(config: Config, *, has_reward_model: bool) -> Section:
    """verl takes turns on all its GPUs. Here half train, and half generate."""
    nodes = config.size_if_known("trainer.nnodes", 1)
    each = config.size_if_known("trainer.n_gpus_per_node", 8)
    trainer = {"replicas": nodes // 2, "gpus": each} if nodes > 1 else {"replicas": 1, "gpus": max(each // 2, 1)}
    left = max(nodes * each - trainer["replicas"] * trainer["gpus"] - has_reward_model, 1)
    parallel = config.size_if_known(f"{ROLLOUT}.tensor_model_parallel_size", 2)
    while parallel > min(left, each):
        parallel //= 2
    layout = _parallelism(config, trainer["replicas"] * trainer["gpus"])
    found = {"trainer": trainer | layout, "rollout": {"replicas": left // parallel, "gpus": parallel}}
    return found | ({"reward": {"replicas": 1 + left % parallel, "gpus": 1}} if has_reward_model else {})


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
