"""TRL's side of versus_trl.py. It runs in an environment of its own, and writes each step's end and sampled tokens."""

import json
import random
import runpy
import sys
import time
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

folder, model, new_tokens, steps = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
sampled, called, lines = [], [], []


def noise(completions, **_):
    called.extend(call for each in completions for message in each for call in message.get("tool_calls") or ())
    return [random.random() for _ in completions]


class Counted(GRPOTrainer):
    """A completion has the tools' tokens too, so those that are sampled are counted here."""

    def _generate_single_turn(self, *args, **options):
        token_ids, logprobs = super()._generate_single_turn(*args, **options)
        sampled.extend(map(len, token_ids))
        return token_ids, logprobs


class Clock(TrainerCallback):
    def on_step_end(self, *args, **options):
        lines.append({"time": time.time(), "sampled_tokens": sum(sampled), "tool_calls": len(called)})
        sampled.clear()
        called.clear()


gpu = torch.cuda.is_available()
settings = GRPOConfig(
    output_dir=str(folder / "trl"),
    num_generations=8,
    per_device_train_batch_size=8,
    gradient_accumulation_steps=4,
    max_completion_length=new_tokens,
    max_steps=steps,
    learning_rate=1e-6,
    beta=0.0,
    use_cpu=not gpu,
    bf16=gpu,
    gradient_checkpointing=False,
    model_init_kwargs={"dtype": torch.float32},
    save_strategy="no",
    report_to="none",
)
if (folder / "example").exists():
    drawn = runpy.run_path(str(folder / "example/circles.py"))["rows"](400)
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in drawn]
    processor = AutoProcessor.from_pretrained(model, **json.loads((folder / "processor.json").read_text()))
    processor.tokenizer.padding_side = "left"
    model = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    for part in (model.model.vision_model, model.model.connector):
        part.requires_grad_(False)
    settings.model_init_kwargs = None
else:
    rows, processor = [json.loads(line) for line in (folder / "train.jsonl").read_text().splitlines()], None
tools = None
if (folder / "multiply.py").exists():
    tools = [runpy.run_path(str(folder / "multiply.py"))["multiply"]]
    processor = AutoTokenizer.from_pretrained(model, padding_side="left")
    processor.chat_template = (folder / "template.jinja").read_text()
    # As on the other side: two replies, each with its own limit.
    settings.max_tool_calling_iterations, settings.max_completion_length = 1, 4 * new_tokens
    settings.generation_kwargs = {"max_new_tokens": new_tokens}
data = Dataset.from_list(rows)
Counted(model, noise, settings, data, processing_class=processor, callbacks=[Clock()], tools=tools).train()
(folder / "trl.json").write_text(json.dumps(lines))
