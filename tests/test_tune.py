"""`tfaudit tune`, ranked by printed figures so that no test depends on speed."""

import json
import random
import re
import sys

import pytest
from support import MKL, audit, exports, run

from tfaudit.judge.audit import situation_of
from tfaudit.judge.candidates import candidates
from tfaudit.judge.ranking import rank
from tfaudit.measure.tune import read_metric
from tfaudit.model.measurement import Trial


def tune(script, *options, cwd=None):
    common = ("--python", sys.executable, "--cpus", 8, "--metric", r"step: (\S+)")
    return run("tune", *common, *options, "--", "sh", "-c", script, env={"PYTHONPATH": str(MKL)}, cwd=cwd)


def test_the_winner_can_be_pasted_and_the_runs_were_announced_and_interleaved(tmp_path):
    script = 'echo "$OMP_NUM_THREADS/$KMP_BLOCKTIME" >> log;'
    script += '[ "$OMP_NUM_THREADS" = 1 ] && echo step: 4 || echo step: 10'
    done = tune(script, cwd=tmp_path)
    assert (done.returncode, exports(done.stdout)) == (0, [{"OMP_NUM_THREADS": "1"}])
    assert "one OpenMP thread is 60% better" in done.stdout
    assert "will run many times" in done.stderr
    assert (tmp_path / "log").read_text().split()[:3] == ["/", "1/", "8/"]


def test_a_failing_setting_is_reported_and_never_ranked():
    done = tune('echo step: 5; [ -z "$TF_DISABLE_MKL" ] || { echo step: 1; exit 9; }', "--format", "json")
    tuning = json.loads(done.stdout)["tuning"]
    last = tuning["trials"][-1]
    assert (last["name"], last["median"], last["exit_status"]) == ("oneDNN off", None, 9)
    assert (done.returncode, tuning["winner"]) == (0, None)
    assert "Nothing beat the noise" in tuning["conclusion"]


@pytest.mark.parametrize(
    ("script", "cause"), [("echo oops; exit 4", "exit status 4: oops"), ("true", "no figure")]
)
def test_a_command_that_never_works_exits_3(script, cause):
    done = tune(script)
    assert (done.returncode, cause in done.stdout, exports(done.stdout)) == (3, True, [])


def test_a_wrong_metric_is_refused_before_anything_runs(cli):
    assert cli("tune", "--metric", "(", "true").status == 2


def test_candidates_fit_the_build(rules):
    def tried(name, **options):
        return [trial.variables for trial in candidates(situation_of(audit(name, **options), rules))]

    openmp = tried("mkl-2.6", cpus="1x6x2")
    assert openmp[:2] == [{}, {"OMP_NUM_THREADS": "1"}]
    assert {"OMP_NUM_THREADS": "3", "TF_NUM_INTEROP_THREADS": "2"} in openmp
    assert {"KMP_BLOCKTIME": "0"} in openmp and {"TF_DISABLE_MKL": "1"} in openmp
    assert any("OMP_PROC_BIND" in values for values in openmp)
    assert {"OMP_NUM_THREADS": "1"} not in tried("mkl-2.6", env={"OMP_NUM_THREADS": "1"})
    stock = tried("stock-2.20")
    assert {"TF_ENABLE_ONEDNN_OPTS": "1"} in stock
    assert not any(name.startswith(("OMP", "KMP")) for values in stock for name in values)


@pytest.mark.parametrize(
    ("baseline", "other", "higher_is_better", "winner"),
    [
        ((10, 10.2, 10.1), (8, 8.1, 8.2), False, "other"),
        ((10, 10.2, 10.1), (8, 8.1, 8.2), True, None),
        ((10, 10.2, 10.1), (12, 12.1, 12.2), True, "other"),
        ((10, 13, 11), (8, 10.5, 9), False, None),
        ((10, 10, 10), (9.9, 9.9, 9.9), False, None),
        ((10,), (1,), False, None),
        ((10, 12, 13, 14, 15, 15, 16, 18, 19, 21), (7, 7, 8, 8, 8, 9, 9, 9, 10, 11), False, "other"),
        ((10, 12, 13, 14, 15, 15, 16, 18, 19, 21), (7, 7, 8, 8, 8, 9, 9, 9, 10, 11), True, None),
    ],
)
def test_a_winner_must_beat_the_noise(rules, baseline, other, higher_is_better, winner):
    trials = [Trial("as it is", {}, baseline), Trial("other", {"A": "1"}, other)]
    assert rank(trials, higher_is_better, rules)[1] == winner


@pytest.mark.parametrize(
    ("runs", "gain", "least", "most"), [(2, 0, 0, 0.05), (3, 0, 0, 0.05), (10, 0, 0, 0.03), (10, 0.3, 0.9, 1)]
)
def test_noise_seldom_wins_and_a_real_gain_mostly_does(rules, runs, gain, least, most):
    rng = random.Random(0)

    def has_winner():
        means = [1, 1 - gain, 1, 1, 1, 1]
        trials = [
            Trial(str(index), {}, tuple(mean * rng.lognormvariate(0, 0.15) for _ in range(runs)))
            for index, mean in enumerate(means)
        ]
        return rank(trials, False, rules)[1] is not None

    assert least <= sum(has_winner() for _ in range(500)) / 500 <= most


@pytest.mark.parametrize(
    ("pattern", "output", "value"),
    [
        (r"(\d+)ms/step", "9ms/step\r7ms/step\n", 7),
        (r"\S+ images/s", "1,234.5 images/s", 1234.5),
        (r"t=(\S+)", "t=1.5e-3", 0.0015),
        (r"t=(\S+)", "t=nan", None),
        (r"t=(\S+)", "t=1e999", None),
    ],
)
def test_metrics(pattern, output, value):
    assert read_metric(re.compile(pattern), output) == value
