"""A run that is written without training, so that its replies can be anything."""

from kuberl.chat.template import Chat
from kuberl.coordinator import summaries
from kuberl.episodes import Episode, GroupId
from kuberl.images import hash_of
from kuberl.runs import journal, lines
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
