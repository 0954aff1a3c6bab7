"""`tfaudit probe`, on small commands. tests/real runs it on TensorFlow."""

import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace

import psutil
import pytest
from support import EXTENSION, MKL, TFAUDIT, run

from tfaudit.judge.diagnose import diagnose
from tfaudit.measure.watcher import TensorFlowProcess
from tfaudit.model.measurement import Measured, Sample

THREADS = "import threading, time\nfor _ in range({}): threading.Thread(target=time.sleep, args=(3,)).start()"
BUSY = Measured((), 0, None, 10, 200, 5, 0, 0, 24, 50, 24, None, {"0-23": 50}, (), (Sample(0, 50, 24),) * 20)


def probe(*command, options=()):
    done = run("probe", "--format", "json", *options, "--", *command)
    return done, json.loads(done.stdout)


def test_the_whole_tree_is_measured_and_its_output_goes_to_stderr():
    five, seven = (f"{sys.executable} -c '{THREADS.format(count)}'" for count in (5, 7))
    script = f"echo hello; {five} & {seven}; wait"
    done, report = probe("sh", "-c", script)
    measured = report["measured"]
    assert (done.returncode, done.stderr, report["audits"]) == (0, "hello\n", [])
    assert measured["threads"] == 1 + 6 + 8
    assert measured["wall_s"] >= 3
    assert measured["voluntary_switches"] >= 12


def test_the_prediction_is_for_what_the_command_loaded_under_its_own_variables():
    program = f"import ctypes; ctypes.CDLL('{MKL / EXTENSION}')\n{THREADS.format(2)}"
    _, report = probe("env", "OMP_NUM_THREADS=3", sys.executable, "-c", program, options=("--cpus", 24))
    (audit,) = report["audits"]
    assert (audit["path"], audit["threads"]["openmp_team"]) == (str(MKL), 3)
    assert report["measured"]["libraries"][0].endswith("libiomp5.so")
    assert "had 3 threads, not the predicted 50" in report["measured"]["disagreements"][0]


def test_the_command_keeps_its_input_and_output():
    done = run("probe", "cat", input="unchanged\n")
    assert done.stdout.startswith("unchanged\n")
    assert "not seen to load TensorFlow" in done.stdout


def test_a_failing_command_is_still_reported():
    done, report = probe("sh", "-c", "exit 7")
    assert (done.returncode, report["measured"]["exit_status"]) == (3, 7)
    assert [each["id"] for each in report["measured"]["diagnoses"]] == ["failed"]
    missing, report = probe("/nowhere")
    assert report["errors"][0]["target"] == "/nowhere"
    assert (missing.returncode, missing.stderr) == (
        3,
        "tfaudit: /nowhere: cannot be run: No such file or directory\n",
    )


def wait_for(path):
    for _ in range(600):
        if path.exists() and path.read_text():
            return int(path.read_text())
        time.sleep(0.05)
    raise AssertionError(f"{path} did not appear")


def is_running(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("arguments", "stop", "status"),
    [
        ("probe --timeout 3", None, 3),
        ("probe", signal.SIGINT, 130),
        ("tune --budget 3", None, 3),
        ("tune", signal.SIGTERM, 130),
    ],
)
def test_what_was_started_ends_and_nothing_else(tmp_path, arguments, stop, status):
    """The orphan has left the session and ignores SIGTERM. The bystander is a child from before `exec`."""
    orphan = "(setsid sh -c 'trap \"\" TERM; echo $$ > orphan; exec sleep 60' &); sleep 60"
    (tmp_path / "job.sh").write_text(orphan)
    command = f"{TFAUDIT} {arguments} --format json --python {sys.executable} -- sh job.sh"
    line = f"sleep 60 >&- & echo $! > bystander; exec {command}"
    with subprocess.Popen(
        ["sh", "-c", line],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        env={**os.environ, "PYTHONPATH": str(MKL)},
    ) as process:
        orphan_pid, bystander = wait_for(tmp_path / "orphan"), wait_for(tmp_path / "bystander")
        if stop:
            process.send_signal(stop)
        report = json.load(process.stdout)
    assert is_running(bystander)
    os.kill(bystander, signal.SIGKILL)
    assert not is_running(orphan_pid)
    assert process.returncode == status
    assert (report.get("measured") or report["tuning"])["stopped"] == ("interrupt" if stop else "timeout")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ["fine"]),
        ({"samples": (Sample(0, 98, 48),) * 20}, ["oversubscribed"]),
        ({"samples": (*BUSY.samples, Sample(0, 98, 48))}, ["fine"]),
        ({"user_s": 80, "system_s": 120}, ["spinning"]),
        ({"user_s": 1, "system_s": 9, "threads": 1, "samples": (Sample(0, 1, 1),) * 20}, ["fine"]),
        ({"masks": {"0": 49, "0-23": 1}}, ["pinned"]),
        ({"masks": {"0": 50}, "cpus": 1, "samples": ()}, ["fine"]),
        ({"user_s": 30, "threads": 560}, ["idle"]),  # tensorflow/tensorflow 14496
    ],
)
def test_diagnoses(rules, changes, expected):
    assert [each.id for each in diagnose(replace(BUSY, **changes), rules)] == expected


@pytest.mark.parametrize(
    ("samples", "threads"), [([1, 7, 8, 7, 7], 7), ([1, 7, 7, 8, 8], 8), ([1, 1, 9], 9), ([7, 7, 9], 9)]
)
def test_one_thread_in_one_sample_is_no_pool(samples, threads):
    assert TensorFlowProcess("", {}, frozenset(), Counter(samples)).threads == threads
