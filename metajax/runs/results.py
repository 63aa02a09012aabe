"""Assembles result.json, for every kind of job. docs/runs.md lists its keys."""

import statistics

import jax
import numpy as np

from metajax.runs.job import Evaluation, Job
from metajax.runs.resumable_loop import BestModel
from metajax.runs.schema import SCORE_KEYS
from metajax.runs.versions import get_versions
from metajax.training.scores import Scores
from metajax.types import JsonObject

_SAME_SCORE_INTERVAL_FRACTION = 0.05  # Rounding can flip a few predictions.
_NOTABLE_DECLINE = 0.1  # Relative to the best validation score.
_CURVE_KEYS = {"mse": "mse", "return": "returns"}


def _format_point(scores: Scores, step: int, number_format: str) -> str:
    return f"{scores.curve[step]:{number_format}} ± {scores.intervals[step]:{number_format}}"


def _summarize(evaluation: Evaluation) -> str:
    scores, last_step = evaluation.scores, len(evaluation.scores.curve) - 1
    exclusions = scores.describe_exclusions()
    if baseline := evaluation.baseline_scores:
        steps = sorted({min(1, last_step), last_step})
        points = ", ".join(f"{_format_point(scores, step, '.3f')} at step {step}" for step in steps)
        return (
            f"{scores.metric} {points}{exclusions}; "
            f"pre-trained {baseline.mean:.3f}{baseline.describe_exclusions()}"
        )
    if inductive := evaluation.inductive_scores:
        point = _format_point(inductive, -1, ".2%")
        return f"{scores}; inductive {point}{inductive.describe_exclusions()}"
    if scores.metric == "return" and not evaluation.has_custom_metric:
        points = ", ".join(_format_point(scores, step, ".2f") for step in range(last_step + 1))
        task_count = len(scores.values) - scores.diverged_count
        return f"return after 0 to {last_step} steps: {points} ({task_count} tasks{exclusions})"
    return str(scores)


def _list_scores(evaluation: Evaluation) -> JsonObject:
    scores = evaluation.scores
    if evaluation.has_custom_metric or scores.metric == "loss":
        return {"metric": scores.metric, "scores": scores.curve, "ci95": scores.intervals}
    if scores.metric in _CURVE_KEYS:
        entries: JsonObject = {_CURVE_KEYS[scores.metric]: scores.curve, "ci95": scores.intervals}
    else:
        entries = {
            "accuracy": scores.mean,
            "ci95": scores.ci95,
            "accuracy_by_step": scores.curve,
            "transductive": scores.transductive,
        }
    if inductive := evaluation.inductive_scores:
        entries |= {"inductive_accuracy": inductive.mean, "inductive_ci95": inductive.ci95}
    if baseline := evaluation.baseline_scores:
        entries[f"baseline_{baseline.metric}"] = baseline.curve
    return entries


def _describe_best(job: Job, records: list[JsonObject], best: BestModel | None) -> str:
    """Returns a suffix with the best validation, if that model is tested or clearly better."""
    validations = {
        record["step"]: (name.removeprefix("val_"), value)
        for record in records
        for name, value in record.items()
        if name.startswith("val_")
    }
    if best is None or int(best.step) not in validations:
        return ""
    (metric, best_value), last_value = validations[int(best.step)], validations[max(validations)][1]
    description = f"best validation {metric}, {best_value:.4g} at step {int(best.step)}"
    if job.options.keep == "best":
        return f"; this is the model with the {description}"
    if last_value is None or abs(last_value - best_value) > _NOTABLE_DECLINE * abs(best_value):
        return f"; the last model is worse than that with the {description}: see keep=best"
    return ""


def has_same_score(stored_result: JsonObject, result: JsonObject) -> bool:
    """Returns whether two results have the same scores, up to rounding."""
    keys = [key for key in (*SCORE_KEYS, "inductive_accuracy") if key in result]
    tolerance = _SAME_SCORE_INTERVAL_FRACTION * np.nan_to_num(result["ci95"])
    return all(
        np.shape(stored_result.get(key, ())) == np.shape(result[key])
        and np.allclose(np.array(stored_result[key], float), result[key], 1e-4, tolerance, True)
        for key in keys
    )


def assemble_result(
    job: Job,
    evaluation: Evaluation,
    records: list[JsonObject],
    seconds: float,
    best: BestModel | None = None,
) -> JsonObject:
    """Returns the entries of result.json that run.json does not have.

    Args:
        records: the lines of the training log.
        seconds: the wall time of the process or call that finishes the run.
        best: the model with the best validation score, if there is one.
    """
    summary = f"{job.options.eval_on} {_summarize(evaluation)}"
    if dropped_count := records[-1].get("dropped_steps") if records else 0:
        summary += f"; {dropped_count} training steps were dropped"
    step_count = records[-1]["step"] if records else job.options.steps
    if step_count < job.options.steps:
        summary += f"; stopped early at step {step_count}"
    summary += _describe_best(job, records, best)
    failure_counts = {
        "diverged_episodes": evaluation.scores.diverged_count,
        "empty_episodes": evaluation.scores.empty_count,
        "dropped_steps": dropped_count,
    }
    groups = evaluation.scores.groups
    curves = {
        name: {"scores": scores.curve, "ci95": scores.intervals}
        for name, scores in evaluation.scores.metrics.items()
    }
    step_times = [time for record in records if (time := record.get("seconds_per_step"))]
    return {
        "summary": summary,
        **_list_scores(evaluation),
        **({"metrics": curves} if len(curves) > 1 else {}),
        "episodes": job.options.eval_episodes,
        **evaluation.protocol,
        **{name: count for name, count in failure_counts.items() if count},
        "steps": step_count,
        **({"best_step": int(best.step)} if best and best.step else {}),
        "seconds": seconds,
        **({"warm_start_seconds": job.warm_start_seconds} if job.warm_start_seconds else {}),
        # The first call includes compilation.
        "seconds_per_step": statistics.median(step_times[1:] or step_times) if step_times else None,
        "device": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "versions": get_versions(),
        "test_checksum": evaluation.test_checksum,
        "episode_scores": evaluation.scores.values[:, -1].tolist(),
        **({} if groups is None else {"episode_groups": groups.tolist()}),
    }
