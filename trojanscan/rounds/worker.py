"""A child process that runs jobs one at a time, so that a hang or a crash costs only the job that caused it.

It is a fresh interpreter, never a fork: torch hangs in a child forked after LightGBM has run.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil

from trojanscan.errors import describe

# Left to itself, glibc hands every large tensor back to the kernel and faults the next one in page by page.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**29)}
WATCH_SECONDS = 0.1


@dataclass(frozen=True)
class Failure:
    """Stands for the result of a job that raised, crashed or passed a limit."""

    message: str


@dataclass(frozen=True)
class Limits:
    """What one job may take."""

    seconds: float
    memory: int


class Worker:
    """Starts its process on the first job, and again after one that killed it."""

    def __init__(self, threads: int, gpu: str | None = None) -> None:
        self._environment = ALLOCATOR | dict(os.environ)
        self._environment |= {f"{library}_NUM_THREADS": str(threads) for library in ("OMP", "MKL", "OPENBLAS")}
        self._environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        if gpu is not None:
            self._environment["CUDA_VISIBLE_DEVICES"] = gpu
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[[Any], Any], job: Any, limits: Limits) -> Any:
        if self._process is None or self._process.poll() is not None:
            # -P: a downloaded folder may be the working directory, and nothing in it may be imported.
            command = [sys.executable, "-P", "-c", f"import {__name__} as worker; worker.serve()"]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=self._environment
            )
        process, done, causes = self._process, threading.Event(), list[str]()
        assert process.stdin and process.stdout
        threading.Thread(target=_watch, args=(process, limits, done, causes), daemon=True).start()
        try:
            process.stdin.write(pickle.dumps((function, job)))
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.close()
            return Failure(causes[0] if causes else f"the worker process died with status {process.returncode}")
        finally:
            done.set()

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()


def _watch(process: "subprocess.Popen[bytes]", limits: Limits, done: threading.Event, causes: list[str]) -> None:
    deadline = time.monotonic() + limits.seconds
    with contextlib.suppress(psutil.NoSuchProcess):
        child = psutil.Process(process.pid)
        while not causes and not done.wait(WATCH_SECONDS):
            if time.monotonic() > deadline:
                causes.append(f"stopped after {limits.seconds:.0f} s without an answer")
            elif child.memory_info().rss > limits.memory:
                causes.append(f"stopped for using over {limits.memory / 2**30:.1f} GiB of memory")
        if causes:
            process.kill()


def _leave_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def serve() -> None:
    """The child's loop. Standard output carries results, so whatever a job prints goes to standard error."""
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    threading.Thread(target=_leave_with, args=(os.getppid(),), daemon=True).start()
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            function, job = pickle.load(sys.stdin.buffer)
            try:
                result = function(job)
            except Exception as error:
                result = Failure(describe(error))
            results.write(pickle.dumps(result))
            results.flush()
