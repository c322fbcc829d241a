"""A teacher as the rest of the code sees it: the model of a job that only evaluates."""

import contextlib
import re
from collections.abc import Iterator

from kuberl.errors import InputError
from kuberl.spec.job import JobSpec
from kuberl.spec.model import Model
from kuberl.spec.services import Broadcast, Rollout
from kuberl.spec.tasks import Teacher

# An engine holds the logits of all tokens that it scores at once. The plan counts logits by sequences, so it gets many.
_PAGED_ARGS = {"max_num_batched_tokens": 2048, "max_num_seqs": 1024}


def as_job(spec: JobSpec, teacher: Teacher) -> JobSpec:
    """The job with the teacher as its model, and with the `teacher` section as its `rollout`."""
    shared = {name: getattr(spec.model, name) for name in ("dtype", "trust_remote_code", "processor_args")}
    model = Model.model_validate({"name": teacher.name, "revision": teacher.revision}).model_copy(update=shared)
    role = spec.teacher
    defaults = _PAGED_ARGS if role.prefers_paged and role.gpus else {}
    arguments = {role.engine_name_of(name): value for name, value in defaults.items()} | role.engine_args
    # With buckets an engine keeps no room for a second copy of its weights.
    rollout = Rollout(staging="buckets").model_copy(update=dict(role) | {"engine_args": arguments})
    return spec.model_copy(update={"model": model, "rollout": rollout, "broadcast": Broadcast()})


@contextlib.contextmanager
def blamed(spec: JobSpec, teacher: Teacher) -> Iterator[None]:
    """Makes errors about such a job name the teacher's own settings."""
    try:
        yield
    except InputError as error:
        place = next(place for place, task, _ in spec.all_tasks() if task.teacher == teacher)
        message = re.sub(r"^spec\.model(?=\.name|\.revision|:)", f"{place}.teacher", str(error))
        raise InputError(re.sub(r"(?<![/\w-])rollout(?=[.:])", "teacher", message)) from None
