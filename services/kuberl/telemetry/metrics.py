"""Every metric of the roles. Their names are public, and docs/metrics.md is written from here."""

from kuberl.telemetry.instruments import Metric

# Every role.
RPC_REQUESTS = Metric("counter", "kuberl_rpc_requests_total", "gRPC calls served.", "method", "code")
RPC_SECONDS = Metric("histogram", "kuberl_rpc_duration_seconds", "Time to serve a gRPC call.", "method")

# The coordinator. A gauge for each of these fields of the last line of metrics.jsonl:
OF_LAST_STEP = {
    "step": Metric("gauge", "kuberl_step", "The last finished step."),
    "loss": Metric("gauge", "kuberl_loss", "The last step's loss."),
    "entropy": Metric("gauge", "kuberl_entropy_nats", "Mean entropy at the last step's trained tokens."),
    "kl": Metric("gauge", "kuberl_kl_nats", "Mean KL from the first weights, if it is in the loss."),
    "reward_kl": Metric("gauge", "kuberl_reward_kl_nats", "The same, if it is in the reward."),
    "reward_kl_coefficient": Metric("gauge", "kuberl_reward_kl_coefficient", "That penalty's coefficient."),
    "teacher_kl": Metric("gauge", "kuberl_teacher_kl_nats", "Mean KL of the sampler from its teachers, per token."),
    "clip_fraction": Metric("gauge", "kuberl_clipped_ratio", "The share of the last step's tokens that were clipped."),
    "grad_norm": Metric("gauge", "kuberl_gradient_norm", "The last step's gradient norm, before clipping."),
    "learning_rate": Metric("gauge", "kuberl_learning_rate", "The last step's learning rate."),
    "logprob_gap": Metric("gauge", "kuberl_logprob_gap_nats", "Mean gap between trainer and sampler, per token."),
    "fresh_logprob_gap": Metric("gauge", "kuberl_fresh_logprob_gap_nats", "The same, over tokens of staleness 0."),
    "turns_mean": Metric("gauge", "kuberl_turns_mean", "Replies in an episode of the last step, on average."),
    "sequences_mean": Metric("gauge", "kuberl_sequences_mean", "Token sequences in such an episode, on average."),
    "step_seconds": Metric("gauge", "kuberl_step_duration_seconds", "How long the last step took."),
}
REWARD = Metric("gauge", "kuberl_reward_mean", "Mean reward in the last step that had the task.", "task")
SCORE = Metric("gauge", "kuberl_score_mean", "Mean of a named score in the last step that had it.", "score")
EVALUATION = Metric("gauge", "kuberl_evaluation_reward_mean", "Mean reward in the last evaluation.", "task")
EPISODES = Metric("counter", "kuberl_episodes_total", "Episodes of finished steps.", "task", "ending")
GROUPS = Metric(
    "counter",
    "kuberl_groups_total",
    "Groups of finished steps: trained, no_advantage, filtered or failed.",
    "task",
    "outcome",
)
EPISODE_EVENTS = Metric(
    "counter",
    "kuberl_episode_events_total",
    "In finished steps: tool_calls, tool_errors, malformed_calls, reward_timeouts or ignored_parameters.",
    "task",
    "kind",
)
TOKENS = Metric("counter", "kuberl_tokens_total", "Tokens of finished steps: prompt or sampled.", "kind")
LENGTH = Metric(
    "histogram",
    "kuberl_episode_sampled_tokens",
    "Sampled tokens in an episode.",
    "task",
    buckets=[2**power for power in range(2, 18)],
)
STALENESS = Metric(
    "histogram",
    "kuberl_staleness_steps",
    "Staleness of a trained episode's oldest token.",
    buckets=(0, 1, 2, 3, 4, 6, 8, 16, 32),
)
TRAINER_TIME = Metric(
    "counter", "kuberl_step_phase_seconds_total", "The trainer's time, by what it did or waited for.", "phase"
)
OPEN_EPISODES = Metric("gauge", "kuberl_open_episodes", "Episodes, by what they wait for.", "phase")

TRAINER_VERSION = Metric("gauge", "kuberl_trainer_version", "The steps that this rank's weights have taken.")
TRAINER_TOKENS = Metric("counter", "kuberl_trainer_tokens_total", "Tokens that this rank computed; a prompt is once.")

BROADCAST_VERSION = Metric("gauge", "kuberl_broadcast_version", "The newest version that broadcast has assembled.")
SYNC_SECONDS = Metric(
    "histogram", "kuberl_sync_duration_seconds", "From the first shard until replicas serve a version.", "transport"
)
SYNC_BYTES = Metric("counter", "kuberl_sync_bytes_total", "Bytes of weights sent, counted for one replica.")

ROLLOUT_VERSION = Metric("gauge", "kuberl_rollout_version", "The version that this replica serves, or -1 for none.")
ROLLOUT_REQUESTS = Metric("gauge", "kuberl_rollout_open_requests", "Replies that this replica is sampling or queues.")
ROLLOUT_TOKENS = Metric("counter", "kuberl_rollout_sampled_tokens_total", "Tokens sampled by this replica.")
PROMPT_TOKENS = Metric(
    "counter", "kuberl_rollout_prompt_tokens_total", "Prompt tokens: a hit or a miss in the prefix cache.", "cache"
)
ROLLOUT_PAUSE = Metric("counter", "kuberl_rollout_paused_seconds_total", "Time spent loading weights.")

TEACHER_TOKENS = Metric("counter", "kuberl_teacher_scored_tokens_total", "Tokens scored by this teacher replica.")

GRADINGS = Metric("counter", "kuberl_reward_calls_total", "Gradings: ok, timeout or error.", "reward", "status")
GRADING_SECONDS = Metric("histogram", "kuberl_reward_duration_seconds", "Time to grade, with the queue.", "reward")

TOOL_CALLS = Metric(
    "counter", "kuberl_tool_calls_total", "Calls of a tool or a `(step)`: ok or error.", "tool", "status"
)
TOOL_SECONDS = Metric("histogram", "kuberl_tool_duration_seconds", "Time in a tool call.", "tool")

SANDBOX_FOLDERS = Metric("gauge", "kuberl_sandbox_open_folders", "Episodes that have a folder on this replica.")


def count_prompt(tokens: int, cached: int) -> None:
    PROMPT_TOKENS("hit").inc(cached)
    PROMPT_TOKENS("miss").inc(tokens - cached)
