"""Rank timed settings, and say whether the best one beat the noise."""

import statistics
from dataclasses import replace
from typing import Optional

from tfaudit.model.measurement import Trial
from tfaudit.model.rules import Rules
from tfaudit.model.text import fill

LEAST_RUNS = 2
_DEVIATIONS = 4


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
    # The best of several settings is ahead by chance alone, so a lead must be well outside the usual
    # scatter. Medians keep one disturbed run from hiding a real gain.
    margin = _DEVIATIONS * statistics.median(
        statistics.median(abs(value - medians[trial.name]) for value in trial.values) for trial in repeated
    )
    for trial in repeated:
        lead = sign * (baseline.median - medians[trial.name])
        every_run_ahead = max(sign * value for value in trial.values) < min(
            sign * value for value in baseline.values
        )
        if every_run_ahead and lead > margin and lead >= rules.limits.least_gain * abs(baseline.median):
            gain = f"{lead / abs(baseline.median):.0%}" if baseline.median else f"{lead:.4g}"
            return ranked, trial.name, str(fill(rules.phrase["tune_winner"], name=trial.name, gain=gain))
    return ranked, None, rules.phrase["tune_noise"]
