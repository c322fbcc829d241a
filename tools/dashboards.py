"""The Grafana dashboards, built with Grafana's SDK."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from grafana_foundation_sdk.builders import common, dashboard, prometheus, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DashboardLinkType,
    DataSourceRef,
    VariableOption,
    VariableRefresh,
)

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
JOB = 'namespace="$namespace", rljob="$job"'
IN_OPERATOR = 'job_namespace="$namespace", rljob="$job"'
# Figures that change once a step need a window that holds one.
STEPS = "$window"
LIVE = "$__rate_interval"


@dataclass(frozen=True)
class Panel:
    title: str
    unit: str
    reading: str
    queries: dict[str, str]  # by legend
    stacked: bool = False


def last(metric: str, by: str = "") -> str:
    return f"max by ({by}) (kuberl_{metric}{{{JOB}}})"


def rate(metric: str, by: str = "", window: str = LIVE, where: str = "") -> str:
    return f"sum by ({by}) (rate(kuberl_{metric}{{{JOB}{where and ', '}{where}}}[{window}]))"


def share(metric: str, by: str) -> str:
    return f"{rate(metric, by, STEPS)} / on () group_left {rate(metric, '', STEPS)}"


def quantile(level: float, metric: str, by: str = "", window: str = LIVE) -> str:
    return f"histogram_quantile({level}, {rate(f'{metric}_bucket', f'le, {by}' if by else 'le', window)})"


def mean(metric: str, by: str = "") -> str:
    return f"{rate(f'{metric}_sum', by, STEPS)} / {rate(f'{metric}_count', by, STEPS)}"


def failing(metric: str, by: str, where: str) -> str:
    """0, and not no data, where there are calls and none fails."""
    return f"({rate(metric, by, where=where)} or 0 * {rate(metric, by)}) / {rate(metric, by)}"


LEARNING = (
    Panel("Reward", "none", "It should rise. Single steps are noisy.", {"{{task}}": last("reward_mean", "task")}),
    Panel(
        "Held-out reward",
        "none",
        "If it falls while the training reward rises, the model is fitting the reward.",
        {"{{task}}": last("evaluation_reward_mean", "task")},
    ),
    Panel("Scores", "none", "The reward's parts, before their weights.", {"{{score}}": last("score_mean", "score")}),
    Panel("Entropy", "suffix: nats", "Near 0, the model has stopped exploring.", {"entropy": last("entropy_nats")}),
    Panel("Loss", "none", "In RL its level says little; with sft it should fall.", {"loss": last("loss")}),
    Panel(
        "KL",
        "suffix: nats",
        "For each token: from a teacher, where it should fall, or from the first weights. Other jobs have none.",
        {"{{__name__}}": f'max by (__name__) ({{__name__=~"kuberl_(teacher_|reward_)?kl_nats", {JOB}}})'},
    ),
    Panel("Gradient norm", "none", "Before clipping. Spikes come before a collapse.", {"norm": last("gradient_norm")}),
    Panel(
        "Clipped tokens",
        "percentunit",
        "0 with one mini-batch. Over a few percent, lower the learning rate.",
        {"clipped": last("clipped_ratio")},
    ),
    Panel(
        "Log-probability gap",
        "suffix: nats",
        "Trainer against sampler. On fresh tokens it is only rounding; the rest is staleness.",
        {"all tokens": last("logprob_gap_nats"), "fresh": last("fresh_logprob_gap_nats")},
    ),
    Panel(
        "Staleness",
        "suffix: steps",
        "Of each episode's oldest token. At algorithm.maxStaleness, generation runs ahead of training.",
        {"mean": mean("staleness_steps")},
    ),
    Panel(
        "Episode length",
        "suffix: tokens",
        "Sampled tokens. A long tail is what the trainer waits for.",
        {"mean": mean("episode_sampled_tokens"), "p95": quantile(0.95, "episode_sampled_tokens", window=STEPS)},
    ),
    Panel(
        "Endings",
        "percentunit",
        "Many at length want a higher sampling.maxNewTokens; any at error want a look at the logs.",
        {"{{ending}}": share("episodes_total", "ending")},
        stacked=True,
    ),
    Panel(
        "Groups",
        "percentunit",
        "Only trained groups teach. With many of no_advantage or filtered, the task is too easy or too hard.",
        {"{{outcome}}": share("groups_total", "outcome")},
        stacked=True,
    ),
    Panel(
        "Turns",
        "short",
        "Replies and token sequences in an episode, on average.",
        {"turns": last("turns_mean"), "sequences": last("sequences_mean")},
    ),
    Panel(
        "Calls and trouble",
        "ops",
        "Malformed calls are the model's mistakes. Tool errors and reward time-outs may be yours; see the logs.",
        {"{{kind}}": rate("episode_events_total", "kind", STEPS)},
    ),
)
THROUGHPUT = (
    Panel(
        "Where the trainer's time goes",
        "percentunit",
        "The widest band is the bottleneck. `kuberl status` names the setting to change.",
        {"{{phase}}": share("step_phase_seconds_total", "phase")},
        stacked=True,
    ),
    Panel(
        "Trainer waiting",
        "percentunit",
        "The time in which it had no batch. Near 0, more replicas would not help.",
        {"waiting": rate("step_phase_seconds_total", "", STEPS, 'phase=~"generation|environment|reward"')},
    ),
    Panel("Step time", "s", "With any evaluation or checkpoint.", {"last step": last("step_duration_seconds")}),
    Panel(
        "Tokens a second",
        "short",
        "Sampled well above settled means work that was lost or spent on evaluation.",
        {
            "sampled": rate("rollout_sampled_tokens_total", window=STEPS),
            "settled in steps": rate("tokens_total", "", STEPS, 'kind="sampled"'),
            "computed by the trainer": rate("trainer_tokens_total", window=STEPS),
        },
    ),
    Panel(
        "Open episodes",
        "short",
        "They pile up at the slowest service.",
        {"{{phase}}": last("open_episodes", "phase")},
        stacked=True,
    ),
    Panel(
        "Replica load",
        "short",
        "Open replies. Replicas should be about level.",
        {"{{replica}}": last("rollout_open_requests", "replica")},
    ),
    Panel(
        "Prefix cache hits",
        "percentunit",
        "With groups of n it can reach (n-1)/n. Each swap of weights empties the cache.",
        {
            "hits": rate("rollout_prompt_tokens_total", "", STEPS, 'cache="hit"')
            + " / "
            + rate("rollout_prompt_tokens_total", "", STEPS)
        },
    ),
    Panel(
        "Sync time",
        "s",
        "From the trainer's first shard until replicas serve it. `stream` in an NCCL job means a failed collective.",
        {"{{transport}}": mean("sync_duration_seconds", "transport")},
    ),
    Panel(
        "Sync size",
        "bytes",
        "To one replica. In bfloat16 it should be a small part of the model.",
        {"a version": f"{rate('sync_bytes_total', '', STEPS)} / {rate('sync_duration_seconds_count', '', STEPS)}"},
    ),
    Panel(
        "Reward latency",
        "s",
        "The 95th percentile, with the queue. If it rises with load, raise reward.replicas.",
        {"{{reward}}": quantile(0.95, "reward_duration_seconds", "reward")},
    ),
    Panel(
        "Tool latency",
        "s",
        "The 95th percentile. (step) is the environment's own.",
        {"{{tool}}": quantile(0.95, "tool_duration_seconds", "tool")},
    ),
)
MESH = (
    Panel(
        "Weight versions",
        "none",
        "All should climb together. A replica that stays behind is not loading.",
        {
            "trainer": last("trainer_version"),
            "broadcast": last("broadcast_version"),
            "{{replica}}": last("rollout_version", "replica"),
        },
    ),
    Panel(
        "Restarts",
        "none",
        "Lost pods that were replaced. `kuberl status` gives the last cause.",
        {"restarts": f"max(kuberl_operator_job_restarts_total{{{IN_OPERATOR}}})"},
    ),
    Panel(
        "Calls",
        "reqps",
        "A line that drops to 0 shows where work stopped.",
        {"{{method}}": rate("rpc_requests_total", "method")},
    ),
    Panel(
        "Failed calls",
        "percentunit",
        "A burst comes with each lost pod. A steady level is a fault. Cancelled calls do not count.",
        {"{{method}}": failing("rpc_requests_total", "method", 'code!~"OK|CANCELLED"')},
    ),
    Panel(
        "Call latency",
        "s",
        "The 95th percentile. Generate lasts a whole reply, and NextOrder waits on purpose.",
        {"{{method}}": quantile(0.95, "rpc_duration_seconds", "method")},
    ),
    Panel(
        "Failed gradings",
        "percentunit",
        "Errors, whose episodes are left out, and time-outs, which score 0.",
        {"{{reward}}": failing("reward_calls_total", "reward", 'status!="ok"')},
    ),
    Panel(
        "Failed tool calls",
        "percentunit",
        "With the model's own wrong arguments, so it should fall as the model learns.",
        {"{{tool}}": failing("tool_calls_total", "tool", 'status="error"')},
    ),
    Panel(
        "CPU",
        "percentunit",
        "Of one core, without worker processes. The coordinator cannot use much more than one.",
        {"{{replica}}": f"sum by (replica) (rate(process_cpu_seconds_total{{{JOB}}}[{LIVE}]))"},
    ),
    Panel(
        "Memory",
        "bytes",
        "Resident in host memory. It should level off after the first steps.",
        {"{{replica}}": f"max by (replica) (process_resident_memory_bytes{{{JOB}}})"},
    ),
    Panel(
        "Operator",
        "short",
        "For all jobs. A queue that does not drain means that the API server is slow or refuses.",
        {
            "queued jobs": "sum(kuberl_operator_queued_jobs)",
            "{{result}} a second": f"sum by (result) (rate(kuberl_operator_reconciles_total[{LIVE}]))",
        },
    ),
)


def texts() -> dict[str, str]:
    boards = {"Learning": LEARNING, "Throughput": THROUGHPUT, "Mesh": MESH}
    return {name.lower(): _text(name, panels) for name, panels in boards.items()}


def _text(name: str, panels: Sequence[Panel]) -> str:
    def chosen(variable: str, query: str) -> dashboard.QueryVariable:
        made = dashboard.QueryVariable(variable).label(variable.title()).datasource(SOURCE).query(query)
        return made.refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)

    others = dashboard.DashboardLink("KubeRL").type(DashboardLinkType.DASHBOARDS).tags(["kuberl"])
    window = dashboard.IntervalVariable("window").label("Average over").values("2m,10m,30m,2h")
    board = (
        dashboard.Dashboard(f"KubeRL / {name}")
        .uid(f"kuberl-{name.lower()}")
        .tags(["kuberl"])
        .refresh("30s")
        .time("now-3h", "now")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .link(others.include_vars(True).keep_time(True))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(chosen("namespace", "label_values(kuberl_step, namespace)"))
        .with_variable(chosen("job", 'label_values(kuberl_step{namespace="$namespace"}, rljob)'))
    )
    if any(STEPS in query for panel in panels for query in panel.queries.values()):
        board.with_variable(window.current(VariableOption(text="10m", value="10m")))
    for number, panel in enumerate(panels, 1):
        board.with_panel(_panel(panel).id(number))
    return json.dumps(json.loads(JSONEncoder().encode(board.build())), indent=1, sort_keys=True) + "\n"


def _panel(panel: Panel) -> timeseries.Panel:
    made = timeseries.Panel().title(panel.title).description(panel.reading).unit(panel.unit).datasource(SOURCE)
    made.span(8).height(8).tooltip(common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI))
    made.legend(common.VizLegendOptions().show_legend(True).placement(kinds.LegendPlacement.BOTTOM))
    if panel.stacked:
        made.stacking(common.StackingConfig().mode(kinds.StackingMode.NORMAL)).fill_opacity(70).min(0)
    for reference, (legend, query) in zip("ABC", panel.queries.items(), strict=False):
        made.with_target(prometheus.Dataquery().ref_id(reference).expr(query).legend_format(legend))
    return made
