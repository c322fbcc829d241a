"""`kuberl compare`: how two runs differ, and whether the difference in their evaluations is more than noise."""

import difflib
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from kuberl import estimates
from kuberl.errors import InputError
from kuberl.inspection.episodes import EpisodeFilter, spread
from kuberl.inspection.records import Record, RowMeans, Source
from kuberl.text import excerpt, printable

Comparison = dict[str, Any]

# A smaller change in a row's mean is rounding.
_LEAST_CHANGE = 1e-9
_STEPS_SHOWN = 12
_CODE_LINES = 200


def compare(a: Source, b: Source, steps: Sequence[int] | None, limit: int | None) -> Comparison:
    """`steps` has one for each run. Up to `limit` rows that got better, and as many worse, come with their prompts."""
    first = a.record(every_evaluation=True)
    second = first if a.label == b.label else b.record(every_evaluation=True)
    ours, theirs = _by_task(first), _by_task(second)
    for source, tasks, step in zip((a, b), (ours, theirs), steps, strict=True) if steps else ():
        if step not in (kept := sorted({each for by_step in tasks.values() for each in by_step})):
            raise InputError(f"--steps: {source.label} has kept evaluations at steps {excerpt(kept, 200)}, not {step}")
    evaluations = {}
    for task in (task for task in ours if task in theirs):
        pairs = [(steps[0], steps[1])] if steps else _pairs(list(ours[task]), list(theirs[task]), first is second)
        if pairs := [(x, y) for x, y in pairs if x in ours[task] and y in theirs[task]]:
            x, y = pairs[-1]
            changed = _changed(ours[task][x], theirs[task][y])
            _add_prompts(b, task, y, [row for rows in changed.values() for row in rows[:limit]])
            differences = [{"steps": [x, y], **paired(ours[task][x], theirs[task][y])} for x, y in pairs]
            evaluations[task] = {"differences": differences, **changed}
    return {
        "runs": [a.label, b.label],
        "settings": differing_settings([first, second]),
        "data": [task for task, digest in first["data"].items() if second["data"].get(task, digest) != digest],
        "code": dict(_code_diffs(first, second)),
        "evaluations": evaluations,
        "unpaired": dict(_unpaired(first, second, evaluations)),
    }


def paired(a: RowMeans, b: RowMeans) -> dict[str, Any]:
    """Over the rows that both have scored. Pairing them takes out how much rows differ in difficulty."""
    both = [(a[key][1], b[key][1]) for key in a if key in b]
    changes = [after - before for before, after in both]
    return {
        "rows": len(both),
        "unpaired_rows": len(a) + len(b) - 2 * len(both),
        "means": [statistics.fmean(each) for each in zip(*both, strict=True)] or None,
        "difference": statistics.fmean(changes) if both else None,
        "interval": estimates.interval(changes),
    }


def differing_settings(records: Sequence[Record]) -> dict[str, list[Any]]:
    paths = dict.fromkeys(path for record in records for path in record["settings"])
    values = {path: [record["settings"].get(path) for record in records] for path in paths}
    return {path: each for path, each in values.items() if any(value != each[0] for value in each)}


def _by_task(record: Record) -> dict[str, dict[int, RowMeans]]:
    found: dict[str, dict[int, RowMeans]] = {}
    for each in record["evaluated"]:
        found.setdefault(each["task"], {})[each["step"]] = each["rows"]
    return found


def _pairs(ours: list[int], theirs: list[int], is_one_run: bool) -> list[tuple[int, int]]:
    """The steps that both have, and then the last of each. One run's evaluations are each set against its first."""
    if is_one_run:
        return [(ours[0], step) for step in ours[1:]]
    return list(dict.fromkeys([*((step, step) for step in ours if step in theirs), (ours[-1], theirs[-1])]))


def _changed(a: RowMeans, b: RowMeans) -> dict[str, list[dict[str, Any]]]:
    """The greatest change first."""
    keys = sorted((key for key in a if key in b), key=lambda key: (-abs(b[key][1] - a[key][1]), a[key][0]))

    def moved(sign: int) -> list[dict[str, Any]]:
        chosen = (key for key in keys if sign * (b[key][1] - a[key][1]) > _LEAST_CHANGE)
        return [{"rows": [a[key][0], b[key][0]], "rewards": [a[key][1], b[key][1]]} for key in chosen]

    return {"worse": moved(-1), "better": moved(1)}


def _add_prompts(source: Source, task: str, step: int, rows: list[dict[str, Any]]) -> None:
    by_index = {row["rows"][1]: row for row in rows}
    for shown in source.episodes(EpisodeFilter(step, task, row=list(by_index), evaluation=True)) if rows else ():
        by_index[shown["row"]].setdefault("prompt", prompt_of(shown))


def prompt_of(shown: dict[str, Any]) -> str:
    """The user's last message before the episode's first reply."""
    messages = shown["messages"]
    replies = [index for index, each in enumerate(messages) if each["role"] == "assistant"]
    given = messages[: replies[-min(shown.get("turns") or 1, len(replies))]] if replies else messages
    return next((str(each["content"]) for each in reversed(given) if each["role"] == "user"), "")


def _code_diffs(a: Record, b: Record) -> Iterator[tuple[str, str]]:
    for name in sorted(a["code"].keys() | b["code"].keys()):
        before, after = (record["code"].get(name, "").splitlines() for record in (a, b))
        if diff := "\n".join(difflib.unified_diff(before, after, f"A/{name}", f"B/{name}", lineterm="")):
            yield name, diff


def _unpaired(a: Record, b: Record, compared: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each other evaluation task, and why it has no paired difference."""
    ours, theirs = ({line["task"] for line in record["evaluations"]} for record in (a, b))
    for task in sorted((ours | theirs) - compared.keys()):
        lines = [line for record in (a, b) for line in record["evaluations"] if line["task"] == task]
        if task not in ours & theirs:
            yield task, f"only {'A' if task in ours else 'B'} has it"
        elif all(line["reward_mean"] is None for line in lines):
            yield task, "it has no rewards"
        elif task in _by_task(a) and task in _by_task(b):
            yield task, "there are no two such evaluations of it"
        else:
            yield task, "its episodes were not kept, as in a run of KubeRL 0.1; use `kuberl eval --dir`"


def text(found: Comparison, limit: int | None) -> str:
    return printable("\n".join(_lines(found, limit)))


def _lines(found: Comparison, limit: int | None) -> Iterator[str]:
    yield from (f"{letter}  {label}" for letter, label in zip("AB", found["runs"], strict=True))
    yield "\nSettings, from A to B:" if found["settings"] else "\nThe settings are the same."
    yield from (f"  {path}: {excerpt(a, 100)} -> {excerpt(b, 100)}" for path, (a, b) in found["settings"].items())
    yield from (f"The rows of the training task {task} differ." for task in found["data"])
    yield "\nCode:" if found["code"] else "The code is the same."
    code = [f"  {line}" for diff in found["code"].values() for line in diff.split("\n")]
    yield from code[:_CODE_LINES]
    if len(code) > _CODE_LINES:
        yield f"  and {len(code) - _CODE_LINES:,} more lines, which --json has"
    for task, evaluation in found["evaluations"].items():
        yield f"\nEvaluation {task}:"
        yield from _evaluation(evaluation, limit)
    yield from (f"\nEvaluation {task} is not compared: {why}." for task, why in found["unpaired"].items())
    if not (found["evaluations"] or found["unpaired"]):
        yield "\nNeither run has an evaluation."


def _evaluation(found: dict[str, Any], limit: int | None) -> Iterator[str]:
    last = found["differences"][-1]
    if not last["rows"]:
        yield "  The two have no row in common. Generated rows depend on training.seed, unless data.args has a seed."
        return
    yield f"  {'Steps':<14}{'A':>8}{'B':>8}{'B - A':>9}  {'95% interval':<20}{'Rows':>6}"
    for each in spread([each for each in found["differences"] if each["rows"]], _STEPS_SHOWN):
        steps = ", ".join(map(str, dict.fromkeys(each["steps"])))
        means = "".join(f"{mean:>8.3f}" for mean in each["means"])
        yield f"  {steps:<14}{means}{each['difference']:>+9.3f}  {interval_text(each):<20}{each['rows']:>6}"
    yield f"  {_verdict(last)}"
    if last["unpaired_rows"]:
        yield f"  {last['unpaired_rows']:,} rows that only one run has scored are left out."
    same = last["rows"] - len(found["worse"]) - len(found["better"])
    yield f"  Rows: {len(found['worse']):,} worse, {len(found['better']):,} better, {same:,} the same."
    for name in (name for name in ("worse", "better") if found[name]):
        rows = found[name][:limit]
        yield f"  {name.title()}{f', the first {len(rows)}' if len(rows) < len(found[name]) else ''}:"
        for row in rows:
            index = "/".join(map(str, dict.fromkeys(row["rows"])))
            change = " -> ".join(f"{reward:.3g}" for reward in row["rewards"])
            yield f"    row {index:<7}{change:<16}{excerpt(row.get('prompt', ''), 80)}"


def interval_text(difference: dict[str, Any]) -> str:
    return " to ".join(f"{end:+.3f}" for end in difference["interval"] or ()) or "none"


def _verdict(difference: dict[str, Any]) -> str:
    if not difference["interval"]:
        return "The rows' changes have no spread, so there is no interval."
    low, high = difference["interval"]
    if low <= 0 <= high:
        return "In the last line the interval has 0 in it, so the difference may be noise."
    return f"In the last line B is {'better' if low > 0 else 'worse'} than A, by more than the noise of these rows."
