"""The manifest's algorithm: a preset, and what may be set over it."""

from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, JsonValue, model_validator

from kuberl.spec.section import FieldError, Section
from kuberl.spec.tasks import PythonReference, Text

Aggregation = Literal["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]


class Preset(NamedTuple):
    advantage: str  # in algorithms/advantages.py
    loss: str  # in algorithms/losses.py
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float = 3.0
    loss_aggregation: Aggregation = "token-mean"
    whitened: bool = False


PRESETS = {
    "grpo": Preset("grpo", "ppo"),
    "dapo": Preset("grpo", "ppo", clip_high=0.28, dual_clip=10.0),
    "dr-grpo": Preset("centred", "ppo", loss_aggregation="seq-mean-token-sum-norm"),
    "rloo": Preset("leave_one_out", "ppo"),
    "reinforce++": Preset("plain", "ppo", whitened=True),
    "gspo": Preset("grpo", "gspo", clip_low=3e-4, clip_high=4e-4, loss_aggregation="seq-mean-token-mean"),
    "cispo": Preset("grpo", "cispo", clip_low=1.0),
    "ppo": Preset("", "ppo"),
    "distill": Preset("", "ppo"),
    "sft": Preset("", "likelihood"),
}
_OF_REWARDS = "filter_groups overlong_buffer advantage kl_in_reward teacher_coefficient"
_UNUSED = {"distill": _OF_REWARDS, "sft": f"group_size max_staleness behavior_weight_cap router_replay {_OF_REWARDS}"}
_FROM_PRESET = ("clip_low", "clip_high", "dual_clip", "loss_aggregation")


class FilterGroups(Section):
    enabled: bool = True
    """False turns off the filter that `dapo` has."""
    metric: Text = "reward"
    """`reward`, which is after shaping, or the name of a score."""
    max_attempts: int = Field(10, ge=1)
    """The job fails if this many times `groupsPerStep` groups do not fill one step."""

    @model_validator(mode="after")
    def _rules(self) -> Self:
        for field in () if self.enabled else ("metric", "max_attempts"):
            self.refuse(field, "unless enabled")
        return self


class OverlongBuffer(Section):
    length: int | None = Field(None, ge=1)
    """The penalty grows over this many tokens before the longest response. Unset: a fifth of that."""
    penalty: float = Field(1.0, ge=0)
    """Taken from the reward of the longest response. 0 turns the buffer off."""

    @model_validator(mode="after")
    def _rules(self) -> Self:
        if not self.penalty:
            self.refuse("length", "with penalty 0")
        return self


class Critic(Section):
    learning_rate: float = Field(1e-5, gt=0, le=1)
    """The critic's peak learning rate. It follows `training.schedule`."""
    warmup_steps: int = Field(0, ge=0)
    """For this many steps only the critic learns."""
    gamma: float = Field(1.0, gt=0, le=1)
    """The discount from one trained token to the next."""
    lambda_: float = Field(1.0, ge=0, le=1, alias="lambda")
    """GAE's trade of variance for bias."""


class KlInReward(Section):
    coefficient: float = Field(0.001, gt=0)
    """Each trained token costs this much of its log-probability less that under the run's first weights."""
    target: float | None = Field(None, gt=0)
    """If set, the coefficient adapts, to bring the KL of a token to this."""
    horizon: int = Field(10_000, ge=1)
    """With `target`: over this many episodes, the coefficient changes by about a fifth at most."""

    @model_validator(mode="after")
    def _rules(self) -> Self:
        if self.target is None:
            self.refuse("horizon", "without target")
        return self


class Function(Section):
    python: PythonReference
    """A function on tensors, with the signature of the built-in ones."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Further keyword arguments for it."""


class Algorithm(Section):
    name: Literal["grpo", "dapo", "dr-grpo", "rloo", "reinforce++", "gspo", "cispo", "ppo", "distill", "sft"] = "grpo"
    """A [preset](algorithms.md) for the settings below. One that you set wins."""
    group_size: int = Field(8, ge=1)
    """Episodes per row."""
    groups_per_step: int = Field(32, ge=1)
    """Groups per step; with `sft`, rows."""
    mini_batches: int = Field(1, ge=1)
    """Optimiser updates per step, each on its share of the step's episodes."""
    max_staleness: int = Field(1, ge=0)
    """How many versions behind the trainer a trained token may be. 0 is synchronous."""
    clip_low: float | None = Field(None, ge=0, le=1)
    """The ratio is clipped below at 1 minus this. Clips act only from the second mini-batch on."""
    clip_high: float | None = Field(None, ge=0)
    """And above at 1 plus this."""
    dual_clip: float | None = Field(None, gt=1)
    """The bound on the ratio where the advantage is negative."""
    kl_coefficient: float = Field(0.0, ge=0)
    """The weight in the loss of the k3 estimate of the KL divergence from the run's first weights."""
    kl_in_reward: KlInReward | None = None
    """A KL penalty that is taken from the reward, before the advantage is worked out."""
    teacher_coefficient: float = Field(0.0, ge=0)
    """Adds this much of the teacher's log-probability less the sampler's to each token's advantage."""
    entropy_coefficient: float = Field(0.0, ge=0)
    """The weight of the entropy bonus."""
    loss_aggregation: Aggregation | None = None
    """How the tokens' losses become one number."""
    behavior_weight_cap: float = Field(2.0, ge=1)
    """The cap on a token's importance weight: its probability under the trainer over that under the sampler."""
    router_replay: bool = False
    """For a mixture of experts: the trainer sends each token to the experts that the sampler chose."""
    filter_groups: FilterGroups | None = None
    """Drops each group whose episodes all did equally well, and draws another. On with `dapo`, or if set."""
    overlong_buffer: OverlongBuffer | None = None
    """A penalty on responses that come near the limit. On with `dapo`, or if set."""
    critic: Critic | None = None
    """The value model of `ppo`."""
    advantage: Function | None = None
    """Your own, in place of the preset's."""
    loss: Function | None = None
    """Your own, in place of the preset's."""

    @property
    def preset(self) -> Preset:
        """With this job's own settings in it."""
        return PRESETS[self.name]._replace(**{field: getattr(self, field) for field in _FROM_PRESET})

    @property
    def supervised(self) -> bool:
        return self.name == "sft"

    @property
    def distills(self) -> bool:
        """Whether it learns from teachers alone."""
        return self.name == "distill"

    @property
    def needs_reference(self) -> bool:
        return bool(self.kl_coefficient or self.kl_in_reward)

    @property
    def filters(self) -> FilterGroups | None:
        return self.filter_groups if self.filter_groups and self.filter_groups.enabled else None

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not (preset := PRESETS.get(name := str(given.get("name", "grpo")))):
            return given
        filled = {cls.key(field): getattr(preset, field) for field in _FROM_PRESET}
        sections = {"dapo": ("filterGroups", "overlongBuffer"), "ppo": ("critic",)}.get(name, ())
        filled |= {section: {} for section in sections}
        return given | {key: value for key, value in filled.items() if given.get(key) is None}

    @model_validator(mode="after")
    def _rules(self) -> Self:
        preset = PRESETS[self.name]
        reason = f"with {self.name}"
        for field in _UNUSED.get(self.name, "").split():
            self.refuse(field, reason)
        self.refuse("advantage" if self.name == "ppo" else "critic", reason)
        for field in () if self.loss else ("clip_low", "clip_high", "dual_clip"):
            if getattr(self, field) != getattr(preset, field):
                if self.supervised or (field == "dual_clip" and preset.loss != "ppo"):
                    raise FieldError((self.key(field),), f"has no effect {reason}; remove it")
                if self.mini_batches == 1:
                    fix = "where the ratio is always 1; raise miniBatches, or remove it"
                    raise FieldError((self.key(field),), f"has no effect with one mini-batch, {fix}")
        compares = self.filters or (preset.advantage not in ("", "plain") and not self.advantage)
        if self.group_size == 1 and compares:
            raise FieldError(("groupSize",), "must be at least 2, since a group's episodes are compared")
        if self.mini_batches > (episodes := self.groups_per_step * (1 if self.supervised else self.group_size)):
            raise FieldError(("miniBatches",), f"a step has only {episodes} episodes to divide")
        if (kl := self.kl_in_reward) and kl.target and 5 * kl.horizon <= episodes:
            problem = f"a step of {episodes} episodes could take the coefficient to 0; raise it above {episodes // 5}"
            raise FieldError(("klInReward", "horizon"), problem)
        return self
