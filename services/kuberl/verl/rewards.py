"""What scores a verl job's episodes: a function of the user's, a reward model, or verl's own scorer. And teachers."""

import re

from kuberl.text import excerpt
from kuberl.verl import data_files
from kuberl.verl.algorithm import Section
from kuberl.verl.config import Config

_SCORER = "kuberl.verl.scorer:compute_score"
# verl puts no limit on a grading.
_BUILT_IN: Section = {"python": _SCORER, "timeoutSeconds": 600}
_TEACHERS = "distillation.teacher_models"


def reward(config: Config) -> Section:
    own = config.spelling("custom_reward_function.path", "reward.custom_reward_function.path").removesuffix(".path")
    path = config.get(f"{own}.path", "")
    name = config.get(f"{own}.name", "compute_score")
    config.drop(f"{'' if own.startswith('reward.') else 'reward.'}custom_reward_function.name", "it has no path")
    for section in ("reward_model", "reward"):
        config.expect(f"{section}.sandbox_fusion.url", [], "use the built-in `code` reward; see docs/tasks.md")
    manager = config.reward_manager()
    switch = config.spelling("reward_model.enable", "reward.reward_model.enable")
    if config.get(switch, False):
        if path:
            config.refuse(switch, "the reward function would ask this model; serve it, and use a `judge` reward")
        return _model(config, switch.removesuffix(".enable"))
    if not path:
        _check_sources(config, f"{own}.path")
        return _BUILT_IN
    source = path.removeprefix("file://").removeprefix("pkg://")
    source = source.replace("/", ".") if path.startswith("pkg://") else source
    args = config.under(f"{own}.reward_kwargs")
    if manager == "batch":
        args = config.under("reward_model.reward_kwargs") | args
    return _BUILT_IN | {"python": f"{source}:{name}"} | ({"args": args} if args else {})


def held_out(config: Config, file: str, trained: Section) -> list[Section]:
    """verl validates by its own scorer even where a reward model trains."""
    if "model" not in trained:
        return [trained]
    from kuberl.verl.scorer import scorer_for  # slow to import

    if (sources := data_files.values(file, "data_source")) and all(map(scorer_for, sources)):
        return [_BUILT_IN, trained | {"weight": 0}]
    config.differ("data.val_files", "the reward model scores a file that is not here, or that has no built-in scorer")
    return [trained]


def _model(config: Config, section: str) -> Section:
    key = config.spelling(f"{section}.model.path", f"{section}.model_path")
    if not (name := config.get(key, "")) and not config.values.get(key):
        config.refuse(key, "is required")
    trusted = config.get(f"{section}.model.trust_remote_code", False)
    if config.values.get(limit := f"{section}.max_length"):
        config.differ(limit, "a reward model is shown as much of an episode's end as its context holds")
    for each in config.unread():
        if each.startswith(f"{section}.") and not each.startswith((f"{section}.reward_", f"{section}.overlong")):
            config.drop(each, "the reward service runs the model, under that model's own chat template")
    return {"model": name} | ({"args": {"trustRemoteCode": True}} if trusted else {})


def _check_sources(config: Config, key: str) -> None:
    for file in (*config.get("data.train_files", []), *_listed(config.resolved("data.val_files"))):
        for source in data_files.values(file, "data_source") or ():
            from kuberl.verl.scorer import scorer_for  # slow to import

            if not scorer_for(source):
                problem = (
                    f"{file} has the data_source {excerpt(source)}, and only verl's scorers of mathematics are here"
                )
                config.refuse(key, f"{problem}; give a function of your own after the file's name")
    config.differ(
        "verl's built-in scorer",
        f"{_SCORER} stands for it. Except on GSM8K, it can differ on which spellings of an answer are right",
    )


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value] if value else []


def teacher_of(config: Config, file: str) -> Section:
    """Empty without distillation."""
    if not config.get("distillation.enabled", False):
        return {}
    named = [
        key.removesuffix(".model_path") for key in config.values if re.match(rf"{_TEACHERS}\.\w+\.model_path", key)
    ]
    models = {each: name for each in named if (name := config.get(f"{each}.model_path", ""))}
    by_key = {config.get(f"{each}.key", ""): name for each, name in models.items()}
    column = config.get("distillation.teacher_key", "data_source")
    chosen = set(models.values())
    if len(chosen) > 1:
        chosen = {by_key.get(value, "") for value in data_files.values(file, column) or ()}
    if len(chosen) != 1 or "" in chosen:
        config.refuse(_TEACHERS, f"a task has one teacher, so {file} must be here, with rows of one teacher's {column}")
        return {}
    return {"teacher": {"name": chosen.pop()}}


def teacher_role(config: Config, teachers: int) -> Section:
    sizes = [key for key in config.values if key.startswith(_TEACHERS) and key.endswith(".tensor_model_parallel_size")]
    gpus = max((config.size(key, 2) for key in sizes), default=2)
    there = config.get("distillation.n_gpus_per_node", 8) * config.get("distillation.nnodes", 1)
    config.drop_unread(_TEACHERS, "teacher.engineArgs takes vLLM's settings")
    return {"replicas": max(there // gpus // teachers, 1), "gpus": gpus}
