"""A run that is written without training, so that its replies can be anything."""

import contextlib
import itertools
import math
import random

from kuberl.chat.template import Chat
from kuberl.coordinator import summaries
from kuberl.episodes import Episode, GroupId
from kuberl.images import hash_of
from kuberl.runs import evaluations, journal, lines
from kuberl.samples import PlacedImage, SampleBuilder

MARKUP = "</script><img src=x onerror=\"document.title='taken'\"><!-- \x1b[2J ⟧ é"


def write_run(project, run, image=b""):
    """With `image`, each prompt shows that file."""
    job, steps = project.job(), []
    run.open(job, project.folder, {})
    run.tokenizer.write_text((chat := Chat(job.spec.model)).vocabulary())
    prompt, files = chat.prompt_ids([{"role": "user", "content": "Why?"}]), {hash_of(image): image} if image else {}
    for step in (1, 2):
        episodes = []
        for sample, (reply, ending) in enumerate(((f"step {step}", "length"), (MARKUP, "stop"))):
            (tokens := SampleBuilder()).add_given(prompt, [PlacedImage(name, 2) for name in files])
            tokens.add_sampled(token_ids := chat.encode(reply), [-1.0] * len(token_ids), step - 1)
            group, marks = GroupId("letters", 0, step), {"scores": {MARKUP: sample}, "advantage": sample - 0.5}
            episodes.append(Episode(group, sample, [tokens.build()], [], ending, sample, images=files, **marks))
        journal.write(run, batch := journal.Batch(step, episodes, {"learning_rate": 1e-3}))
        times = {"time": 0, "step_seconds": 4, "phase_seconds": {"training": 1, "reward": 3}}
        steps.append(summaries.of_step(batch) | times)
    run.metrics.write_bytes(lines.encode(steps))
    run.update(state="complete")


def write_evaluated(project, run, rewards, *overrides, steps=2, prompts=None):
    """`rewards` has, for each evaluated step, each row's episodes' rewards. None is an episode that failed."""
    job, draw = project.job(*overrides), random.Random(str(run.path))
    run.open(job, project.folder, {})
    run.tokenizer.write_text((chat := Chat(job.spec.model)).vocabulary())
    results = []
    for step, rows in rewards.items():
        episodes, asked = [], prompts or [f"Problem {row}" for row in range(len(rows))]
        for row, number in itertools.product(range(len(rows)), range(len(rows[0]))):
            messages, reward = [{"role": "user", "content": asked[row]}], rows[row][number]
            (tokens := SampleBuilder()).add_given(chat.prompt_ids(messages))
            tokens.add_sampled(
                token_ids := chat.encode(f"{run.path.name} says {MARKUP}"), [-1.0] * len(token_ids), step
            )
            marks = {"held_out": True, "error": "broke" if reward is None else None}
            episodes.append(
                Episode(GroupId("held", 0, row), number, [tokens.build()], messages, "stop", reward, **marks)
            )
        with contextlib.closing(evaluations.Writer(run, step, "held")) as writer:
            writer.add(episodes)
            writer.commit(dict(enumerate(asked)))
        results.append({"step": step, "task": "held", **summaries.of_evaluation(episodes, len(rows[0]))})
    run.evaluations.write_bytes(lines.encode(results))
    pace = draw.uniform(1, 6) / steps
    counts = {"episodes": 8, "sampled_tokens": 800, "step_seconds": 4, "turns_mean": 2.5, "tool_calls": 12}
    rising = (1 - math.exp(-pace * step) + draw.gauss(0, 0.1) for step in range(1, steps + 1))
    metrics = (
        {"step": step, "reward_mean": reward, "tool_errors": step % 3, **counts}
        for step, reward in enumerate(rising, 1)
    )
    run.metrics.write_bytes(lines.encode(metrics))
    run.update(state="complete")
