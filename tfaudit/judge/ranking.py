"""Rank timed settings, and say whether the best one beat the noise."""

import math
import statistics
from dataclasses import replace
from typing import Optional

from tfaudit.model.measurement import Trial
from tfaudit.model.rules import Rules
from tfaudit.model.text import fill

LEAST_RUNS = 2
_DEVIATIONS = 12
_LUCK = 0.02


def rank(
    trials: list[Trial], higher_is_better: bool, rules: Rules
) -> tuple[tuple[Trial, ...], Optional[str], str]:
    """The trials best first, the winner's name and the conclusion. `trials` starts with the baseline."""
    sign = -1 if higher_is_better else 1
    medians = {
        trial.name: statistics.median(trial.values) for trial in trials if trial.values and not trial.failure
    }
    trials = [replace(trial, median=medians.get(trial.name)) for trial in trials]
    baseline = trials[0]
    ranked = tuple(sorted(trials, key=lambda trial: (trial.median is None, sign * (trial.median or 0))))
    repeated = [trial for trial in ranked if trial.median is not None and len(trial.values) >= LEAST_RUNS]
    if baseline.median is None:
        return ranked, None, rules.phrase["tune_failed"]
    if baseline not in repeated:
        return ranked, None, rules.phrase["tune_too_few"]
    # Medians keep one disturbed run from hiding a real gain.
    scatter = statistics.median(
        statistics.median(abs(value - medians[trial.name]) for value in trial.values) for trial in repeated
    )
    for trial in repeated:
        lead = sign * (baseline.median - medians[trial.name])
        wins = _wins(trial, baseline, sign)
        # A few runs can show only a wide gap. Many will overlap, however real the gain.
        wide_gap = wins == 1 and lead > _DEVIATIONS * scatter / math.sqrt(len(trial.values))
        # Each further setting is another try at being ahead by luck.
        unlikely = _chance(wins, len(trial.values), len(baseline.values)) * (len(repeated) - 1) < _LUCK
        if (wide_gap or unlikely) and lead > 0 and lead >= rules.limits.least_gain * abs(baseline.median):
            gain = f"{lead / abs(baseline.median):.0%}" if baseline.median else f"{lead:.4g}"
            return ranked, trial.name, str(fill(rules.phrase["tune_winner"], name=trial.name, gain=gain))
    return ranked, None, rules.phrase["tune_noise"]


def _wins(trial: Trial, baseline: Trial, sign: int) -> float:
    """The share of all pairs of runs in which the trial's is ahead."""
    return statistics.fmean(
        sign * ours < sign * theirs for ours in trial.values for theirs in baseline.values
    )


def _chance(wins: float, runs: int, baseline_runs: int) -> float:
    """Of winning so many pairs with no real difference: Mann and Whitney's rank test."""
    deviation = math.sqrt((runs + baseline_runs + 1) / (12 * runs * baseline_runs))
    return 1 - statistics.NormalDist(0.5, deviation).cdf(wins)
