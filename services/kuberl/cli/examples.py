"""The examples that `--help` shows."""

EXAMPLES = {
    "run": (
        "job.yaml",
        "job.yaml --dir runs/trial --set training.steps=5 --set tasks.0.data.limit=8",
        "job.yaml --launcher ray --dir /shared/runs/gsm8k",
    ),
    "check": ("job.yaml", "job.yaml --gpu-memory 24Gi", "job.yaml --rows --set tasks.0.data.limit=3"),
    "score": ("job.yaml replies.jsonl",),
    "eval": (
        "job.yaml --set model.name=runs/gsm8k/model",
        "job.yaml --set model.from.run=runs/gsm8k --set model.from.step=100 --dir evals/step-100",
    ),
    "submit": (
        "job.yaml -n research --set rollout.replicas=8",
        "job.yaml --launcher slurm -- --partition gpu --time 24:00:00",
    ),
    "status": ("runs/gsm8k --watch", "gsm8k -n research --json"),
    "logs": ("runs/gsm8k --tail 20", "gsm8k rollout-1 --follow"),
    "episodes": (
        "runs/gsm8k --step 40 --max-reward 0",
        "gsm8k --ending length --limit 0 --json",
        "runs/gsm8k --evaluation --row 17",
    ),
    "report": ("runs/gsm8k --to gsm8k.html", "runs/rate-* --to sweep.html"),
    "compare": ("runs/rate-1e-6 runs/rate-3e-6", "runs/gsm8k runs/gsm8k --steps 0 100 --json"),
    "scale": ("runs/gsm8k 4", "gsm8k 2 --role teacher"),
    "export": ("runs/gsm8k --step 100 --to models/step-100", "runs/lora --adapter --to adapters/last"),
    "replay": ("runs/gsm8k --dir runs/again",),
    "import": ("verl run_grpo.sh > job.yaml", "verl config.yaml trainer.total_epochs=1 > job.yaml"),
    "completion": ("bash > ~/.local/share/bash-completion/completions/kuberl", "zsh > ~/.zfunc/_kuberl"),
    "serve": ("reward --job job.yaml --identity keys/reward --coordinator 127.0.0.1:7700",),
}
FIRST = ("check job.yaml", "run job.yaml", "status runs/NAME --watch", "run --help")
