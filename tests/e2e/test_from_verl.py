import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

STEPS = "def steps(completions, trainer_state):\n    return [trainer_state.global_step / trainer_state.max_steps]"


def test_a_verl_job_is_imported_and_trains_with_only_model_and_sizes_changed(project):
    shutil.copytree(Path(__file__).parents[1] / "data/verl", project.folder, dirs_exist_ok=True)
    (project.folder / "gsm8k").mkdir()
    for split in ("train", "test"):
        rows = [
            {
                "data_source": "openai/gsm8k",
                "prompt": [{"role": "user", "content": f"Ann has {n} pens and buys 2. How many? End with ####."}],
                "ability": "math",
                "reward_model": {"style": "rule", "ground_truth": str(n + 2)},
                "extra_info": {"split": split, "index": n},
            }
            for n in range(8)
        ]
        pq.write_table(pa.Table.from_pylist(rows), project.folder / f"gsm8k/{split}.parquet")
    sizes = ["data.train_batch_size=4", "data.max_prompt_length=128", "data.max_response_length=8"]
    sizes += ["actor_rollout_ref.actor.ppo_mini_batch_size=2", "trainer.total_epochs=1"]
    result = project.kuberl("import", "verl", "run_gsm8k.sh", f"actor_rollout_ref.model.path={project.model}", *sizes)
    project.write("job.yaml", result.stdout)
    project.write("trl.py", STEPS)
    project.train("tasks.0.rewards.1={python: 'trl.py:steps', weight: 0}")

    lines = project.lines()
    assert [(line["episodes"], line["staleness_max"], line["scores"]["steps"]) for line in lines] == [
        (20, 0, 0),
        (20, 0, 0.5),
    ]
    assert all(line["grad_norm"] > 0 and "kl" in line and "compute_score/acc" in line["scores"] for line in lines)
    assert [line["step"] for line in project.lines("evaluations.jsonl")] == [0, 2]
    assert (project.run / "model/config.json").exists() and not (project.folder / "it-was-run").exists()
