"""Start a command, wait for it, and end what it started. Nothing else is ever signalled."""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Optional, Union

import psutil

from tfaudit.errors import AuditError
from tfaudit.model.measurement import Stopped

GRACE_S = 2

_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class Outcome:
    exit_status: int
    stopped: Optional[Stopped]
    wall_s: float
    usages: tuple[resource.struct_rusage, ...]  # between them, of every thread of every process that ended


class Tree:
    """The processes that descend from the command. tfaudit adopts orphans, so none can slip away.

    A process group would not do: a command in one of its own cannot read the terminal.
    """

    def __init__(self) -> None:
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._me = psutil.Process()
        self._strangers = self._me.children()  # inherited from a shell that ran `exec tfaudit`

    def members(self) -> list[psutil.Process]:
        spared = set(self._strangers)
        for stranger in self._strangers:
            with contextlib.suppress(psutil.Error):
                spared.update(stranger.children(recursive=True))
        self._strangers = list(spared)
        return [process for process in self._me.children(recursive=True) if process not in spared]

    def end(self) -> None:
        deadline = time.monotonic() + GRACE_S
        told: set[psutil.Process] = set()
        while (living := list(filter(_is_living, self.members()))) and time.monotonic() < deadline + GRACE_S:
            for process in living:
                with contextlib.suppress(psutil.Error):
                    if time.monotonic() > deadline:
                        process.kill()
                    elif process not in told:
                        process.terminate()
            told.update(living)
            time.sleep(0.02)

    def reap(self) -> Iterator[resource.struct_rusage]:
        for process in self.members():
            with contextlib.suppress(ChildProcessError):
                pid, _, usage = os.wait4(process.pid, os.WNOHANG)
                if pid:
                    yield usage


def _is_living(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def run(
    command: Sequence[str],
    env: Mapping[str, str],
    *,
    timeout: Optional[float],
    tick: Callable[[Tree, float], float],
    stdout: Union[int, IO[bytes], None],
    unattended: bool = False,
) -> Outcome:
    """`tick` gets the seconds so far, and returns how long to wait before it is called again.

    An unattended command gets no input, has its stderr joined to `stdout`, and may leave nothing running.
    """
    tree, done, start = Tree(), threading.Event(), time.monotonic()
    ends: list[tuple[float, int, resource.struct_rusage]] = []

    def wait() -> None:
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        ends.append((time.monotonic() - start, child.returncode, usage))
        done.set()

    with interruptions() as interrupted:
        try:
            stdin, stderr = (subprocess.DEVNULL, subprocess.STDOUT) if unattended else (None, None)
            child = subprocess.Popen(
                command, env=env, stdin=stdin, stdout=stdout, stderr=stderr, close_fds=False
            )
        except OSError as error:
            raise AuditError(f"{command[0]}: cannot be run: {error.strerror}") from error
        threading.Thread(target=wait, daemon=True).start()
        stopped: Optional[Stopped] = None
        try:
            while not (stopped or done.is_set()):
                left = float("inf") if timeout is None else timeout - (time.monotonic() - start)
                if not done.wait(min(tick(tree, time.monotonic() - start), left)) and left <= 0:
                    stopped = "timeout"
                if interrupted.is_set():
                    stopped = "interrupt"
        finally:
            if stopped or unattended or not done.is_set():
                tree.end()
        if not done.wait(GRACE_S):
            raise AuditError(f"{command[0]}: process {child.pid} did not end when it was killed")
        wall_s, status, usage = ends[0]
        return Outcome(status, stopped, wall_s, (usage, *tree.reap()))


@contextlib.contextmanager
def interruptions() -> Iterator[threading.Event]:
    """Turns Ctrl-C and a scheduler's SIGTERM into a flag, so that the clean-up itself is not interrupted."""
    flag = threading.Event()
    # A signal that is ignored, as under nohup, stays ignored for the command too.
    heeded = [
        number
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN
    ]
    earlier = {number: signal.signal(number, lambda *_: flag.set()) for number in heeded}
    try:
        yield flag
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
