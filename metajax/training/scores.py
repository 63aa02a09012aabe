"""The scores of test episodes, and their summary statistics."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

HIGHER_IS_BETTER = {"accuracy": True, "return": True, "mse": False, "loss": False}
"""The direction of each built-in metric."""
_Z_SCORE_95 = 1.96  # The two-sided 95% quantile of the standard normal distribution.


def compute_interval(values: np.ndarray, groups: np.ndarray | None = None) -> float:
    """Returns the half-width of the 95% confidence interval of the mean of the finite `values`.

    Args:
        values: `(episodes,)` scores, or paired differences of scores.
        groups: `(episodes,)` identifiers, for a cluster-robust interval; `None` if the episodes are
            independent. With fewer than 2 groups or episodes, the result is NaN.
    """
    is_finite = np.isfinite(values)
    values = values[is_finite].astype(np.float64)
    if len(values) < 2:
        return np.nan
    if groups is None:
        return float(_Z_SCORE_95 * values.std(ddof=1) / np.sqrt(len(values)))
    from scipy.special import stdtrit

    _, group_indices = np.unique(groups[is_finite], return_inverse=True)
    residual_sums = np.bincount(group_indices, values - values.mean())
    group_count = len(residual_sums)
    if group_count < 2:
        return np.nan
    standard_error = np.sqrt(group_count * residual_sums.var(ddof=1)) / len(values)
    return float(stdtrit(group_count - 1, 0.975) * standard_error)


class Scores(NamedTuple):
    """The per-episode scores of an evaluation, with their means and 95% confidence intervals.

    Statistics are over the `n` episodes with a finite score. An interval's half-width is::

        1.96 * std(scores, ddof=1) / sqrt(n)

    Episodes of one group are correlated. With `G` groups, the interval is cluster-robust, and is
    for the mean over new groups. `sums` has each group's sum of `scores - mean(scores)`::

        student_t_quantile(0.975, G - 1) * std(sums, ddof=1) * sqrt(G) / n

    Attributes:
        values: `(episodes, points)`: one point, or one before adapting and one after each step.
            An episode whose adaptation diverged has NaN or infinity.
        metric: the name of the score.
        transductive: whether an output could depend on other queries; `None` if not applicable.
        empty_count: episodes that are omitted from `values` because all their queries are masked.
        groups: `(episodes,)`, each episode's index in the sorted distinct `groups` of
            `regression_tasks`. `None` for any other sampler.
        metrics: from `evaluate`, the `Scores` of each entry of a dict metric by name. The columns
            of an `(examples, columns)` entry follow it, as `name/0`, `name/1` and so on.

    Examples:
        >>> import numpy as np
        >>> import metajax
        >>> scores = metajax.Scores(np.array([[0.2, 0.6], [0.4, 0.8], [0.3, np.nan]]), "accuracy")
        >>> [round(mean, 3) for mean in scores.curve]
        [0.3, 0.7]
        >>> print(scores)
        accuracy 70.00% ± 19.60% (2 episodes; 1 more diverged)
    """

    values: np.ndarray
    metric: str
    transductive: bool | None = None
    empty_count: int = 0
    groups: np.ndarray | None = None
    metrics: Mapping[str, "Scores"] = {}

    def _list_finite_columns(self) -> list[np.ndarray]:
        return [column[np.isfinite(column)].astype(np.float64) for column in self.values.T]

    @property
    def diverged_count(self) -> int:
        """The number of episodes without a finite score after adapting."""
        return int((~np.isfinite(self.values[:, -1])).sum())

    @property
    def group_count(self) -> int | None:
        """The number of groups with a finite score after adapting, or `None` without `groups`."""
        if self.groups is None:
            return None
        return len(np.unique(self.groups[np.isfinite(self.values[:, -1])]))

    @property
    def curve(self) -> list[float]:
        """The mean score at each point of the adaptation curve."""
        return [
            float(column.mean()) if len(column) else np.nan
            for column in self._list_finite_columns()
        ]

    @property
    def intervals(self) -> list[float]:
        """The half-width of the 95% interval at each point, over `groups` or else episodes."""
        return [compute_interval(column, self.groups) for column in self.values.T]

    @property
    def mean(self) -> float:
        """The mean score after adaptation."""
        return self.curve[-1]

    @property
    def ci95(self) -> float:
        """The half-width of the 95% confidence interval of `mean`."""
        return self.intervals[-1]

    def describe_exclusions(self) -> str:
        """Returns a suffix such as "; 1 more diverged", or "" if every episode has a score."""
        is_built_in_metric = self.metric in HIGHER_IS_BETTER
        nonfinite_cause = "diverged" if is_built_in_metric else "diverged or had an undefined score"
        count_by_cause = {nonfinite_cause: self.diverged_count, "had no queries": self.empty_count}
        return "".join(
            f"; {count} more {cause}" for cause, count in count_by_cause.items() if count
        )

    def _format_mean(self) -> str:
        number_format = ".2%" if self.metric == "accuracy" else ".3f"
        return f"{self.metric} {self.mean:{number_format}} ± {self.ci95:{number_format}}"

    def __str__(self) -> str:
        mode = {True: ", transductive", False: ", inductive", None: ""}[self.transductive]
        others = [x for name, x in self.metrics.items() if not name.rpartition("/")[2].isdecimal()]
        score = ", ".join(x._format_mean() for x in (self, *others[1:]))
        episode_count = len(self.values) - self.diverged_count
        if self.groups is not None:
            score += f" over {self.group_count} group{'' if self.group_count == 1 else 's'}"
        return f"{score} ({episode_count} episodes{mode}{self.describe_exclusions()})"

    def __repr__(self) -> str:
        return f"<Scores: {self}>"
