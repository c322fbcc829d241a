"""A batch that kills the trainer is tried in ever smaller micro-batches, and then fails the job. No I/O here."""

from kuberl.errors import JobError


class StepRetries:
    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens  # in a micro-batch, as the trainer has it
        self._step = 0
        self._deaths = 0
        self._unfinished: int | None = None  # the incarnation that was given the step, and has not finished it
        self._working_on: dict[str, list[str]] = {}

    @property
    def _sizes(self) -> tuple[int | None, ...]:
        """For the first try and each later one. One death is most often a pre-emption, so the second is the same."""
        return (None, None, max(self.max_tokens // 4, 1), 1)

    def note_episodes(self, rank: str, episodes: list[str]) -> None:
        """What a rank is computing. It reports that only on the last try."""
        if episodes:
            self._working_on[rank] = episodes

    def note_stop(self) -> None:
        """The trainer was told to stop, so the batch is not to blame."""
        self._unfinished = None

    def note_request(self, incarnation: int) -> None:
        """A trainer has asked for a command."""
        if self._unfinished is not None and incarnation != self._unfinished:
            self._deaths += 1
        self._unfinished = None
        if self._deaths >= len(self._sizes):
            episodes = sorted({each for names in self._working_on.values() for each in names})
            where = f", in episode {' or '.join(episodes)} (task/epoch/row/sample)" if episodes else ""
            raise JobError(
                f"the trainer died {self._deaths} times in step {self._step}, at last with one sequence at a time"
                f"{where}. If it ran out of memory, set training.gradientCheckpointing or give it more, and the "
                "same job goes on from this step."
            )

    def begin_step(self, step: int, incarnation: int) -> int | None:
        """Notes that the trainer has this step. Returns the most tokens for a micro-batch, if it must be smaller."""
        if step < self._step and self._deaths:
            return None  # it is replaying earlier steps
        if step != self._step:
            self._step = step
            self._deaths = 0
            self._working_on = {}
        self._unfinished = incarnation
        return self._sizes[min(self._deaths, len(self._sizes) - 1)]
