"""Whole jobs with images, held to plain transformers."""

import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kuberl import images
from kuberl.models import source
from tests.support import audit, vision


def stored(project):
    return {path.name for path in project.run.glob("media/*")}


def named(project):
    return {name for step in project.journal().values() for row in step for name in row.get("media") or ()}


def tower_has_changed(project):
    first, last = vision.plain(project.model), vision.plain(project.run / "model")
    tower = source.towers(first)
    changed = [(a in tower, not a.equal(b)) for a, b in zip(first.parameters(), last.parameters(), strict=True)]
    assert (False, True) in changed
    return (True, True) in changed


def test_a_run_is_exact_and_its_folder_alone_replays_it(project, vision_models):
    project.model = vision_models["qwen3_vl"]
    project.manifest(
        model={"name": str(project.model), "processorArgs": {"max_pixels": 512}},
        tasks=vision.two_tasks(project),
        algorithm={"groupSize": 4, "groupsPerStep": 4, "maxStaleness": 1},
        evaluation={"tasks": [project.task()]},
        checkpoint={"everySteps": 1},
        trainer={"processes": 2},
        coordinator={"workers": 1},
    )
    project.train()
    assert stored(project) == named(project) > {images.hash_of(vision.drawn(seed)) for seed in (1, 2, 3)}
    assert not tower_has_changed(project) and not any(line["failed_episodes"] for line in project.lines())
    audit.assert_sampler_is_exact(project)
    audit.assert_trained_as_journalled(project)
    assert "<|image_pad|>×6" in project.kuberl("episodes", "run", "--task=zooming").stdout  # noqa: RUF001
    for path in project.folder.glob("*.png"):
        path.unlink()
    audit.assert_replay_gives_the_same_bits(project)
    assert {path.name for path in project.folder.glob("replayed/media/*")} == stored(project)


@pytest.mark.exhaustive
def test_sft_with_adapters_and_then_rl_from_it(project, vision_models):
    project.model = vision_models["gemma3"]
    rows = [{"prompt": "What?", "image": images.data_url(vision.drawn(n)), "answer": "ab"[n % 2]} for n in range(8)]
    project.rows("train.jsonl", rows)
    project.manifest(
        model={"name": str(project.model), "lora": {"rank": 2}},
        tasks=[project.task(rewards=[])],
        algorithm={"name": "sft", "groupsPerStep": 2},
        sampling={},
        training={"epochs": 1, "learningRate": 1e-2},
        checkpoint={"everySteps": 1, "keep": 1, "journalSteps": 1},
    )
    project.train()
    first = [row for row in rows if images.hash_of(images.from_encoded(row["image"])) not in stored(project)]
    assert len(first) == 6 and stored(project) == named(project) and not tower_has_changed(project)
    project.kuberl("export", "run", "--to=exported")
    assert (project.folder / "exported/model.safetensors").read_bytes() == (
        project.run / "model/model.safetensors"
    ).read_bytes()

    project.run.rename(project.folder / "sft")
    project.manifest(model={"from": {"run": "sft"}, "trainVision": True}, checkpoint={"everySteps": 1})
    project.train()
    project.model = project.folder / "exported"
    assert tower_has_changed(project)
    audit.assert_sampler_is_exact(project)
    audit.assert_trained_as_journalled(project)


def test_a_verl_job_with_images_is_imported_and_trains(project, vision_models):
    project.model = vision_models["qwen2_5_vl"]
    shutil.copytree(Path(__file__).parents[1] / "data/verl", project.folder, dirs_exist_ok=True)
    (project.folder / "gsm8k").mkdir()
    rows = [
        {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": "In <image>, find x."}],
            "figures": [{"bytes": vision.drawn(n), "path": None}],
            "reward_model": {"style": "rule", "ground_truth": str(n)},
            "extra_info": {"split": "train"},
        }
        for n in range(4)
    ]
    for split in ("train", "test"):
        pq.write_table(pa.Table.from_pylist(rows), project.folder / f"gsm8k/{split}.parquet")
    keys = ["data.train_batch_size=4", "data.max_prompt_length=128", "data.max_response_length=8"]
    keys += ["actor_rollout_ref.actor.ppo_mini_batch_size=2", "trainer.total_epochs=1", "data.image_key=figures"]
    result = project.kuberl("import", "verl", "run_gsm8k.sh", f"actor_rollout_ref.model.path={project.model}", *keys)
    project.write("job.yaml", result.stdout)
    project.train()
    # verl trains the tower unless it is told not to.
    assert stored(project) == {images.hash_of(vision.drawn(n)) for n in range(4)} and tower_has_changed(project)
