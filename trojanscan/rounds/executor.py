"""Runs one function over many jobs: in local worker processes, or in those of a Dask cluster."""

import itertools
import os
import queue
import shutil
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil
from tqdm import tqdm

from trojanscan.errors import ScanError
from trojanscan.rounds.worker import Failure, Limits, Worker

Job = TypeVar("Job")
Result = TypeVar("Result")
Outcomes = Iterator[tuple[int, Any]]

MEMORY_OF_A_WORKER = 3 * 2**30


@dataclass(frozen=True)
class Executor:
    """Where jobs run and what each may take. None leaves the choice to the machine."""

    workers: int | None = None
    scheduler: str | None = None
    device: str | None = None
    seconds: float = 3600
    memory: int | None = None

    def run(
        self, function: Callable[[Job], Result], jobs: Sequence[Job], label: str
    ) -> Iterator[tuple[int, Result | Failure]]:
        """Yield each job's index and outcome once, as they finish. Only a few jobs are in flight at a time."""
        if jobs:
            outcomes = self._on_cluster(function, jobs) if self.scheduler else self._here(function, jobs)
            yield from tqdm(outcomes, label, len(jobs), unit="model", disable=len(jobs) == 1 or None, smoothing=0)

    def _here(self, function: Callable[[Any], Any], jobs: Sequence[Any]) -> Outcomes:
        gpus = _gpus() if self.device in (None, "cuda") and len(jobs) > 1 else []
        memory = psutil.virtual_memory().total
        count = min(len(jobs), self.workers or len(gpus) or max(1, min(_cores(), memory // MEMORY_OF_A_WORKER)))
        limits = Limits(self.seconds, self.memory or int(0.8 * memory / count))
        threads = max(1, min(_cores() // count, _threads_allowed(_cores())))
        workers = [Worker(threads, gpus[i % len(gpus)] if gpus else None) for i in range(count)]
        idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in workers:
            idle.put(worker)

        def call(index: int) -> tuple[int, Any]:
            worker = idle.get()
            try:
                return index, worker.call(function, jobs[index], limits)
            finally:
                idle.put(worker)

        callers = futures.ThreadPoolExecutor(count)
        try:
            submitted = (callers.submit(call, index) for index in range(len(jobs)))
            for future in _as_finished(submitted, lambda: count, futures.wait):
                yield future.result()
        finally:
            callers.shutdown(wait=False, cancel_futures=True)
            for worker in workers:
                worker.close()

    def _on_cluster(self, function: Callable[[Any], Any], jobs: Sequence[Any]) -> Outcomes:
        try:
            import distributed
        except ImportError as error:
            raise ScanError("--scheduler needs Dask: install trojanscan with the extra `cluster`") from error
        with distributed.Client(self.scheduler, set_as_default=False) as client:
            indices: dict[Any, int] = {}

            def submit(index: int) -> Any:
                future = client.submit(_call_on_node, function, jobs[index], self.seconds, self.memory, pure=False)
                indices[future.key] = index
                return future

            def window() -> int:
                return 2 * max(1, sum(client.nthreads().values()))

            with client.as_current():
                for future in _as_finished(map(submit, range(len(jobs))), window, distributed.wait):
                    try:
                        outcome = future.result()
                    except distributed.KilledWorker:
                        outcome = Failure("every cluster worker that took this model died")
                    yield indices.pop(future.key), outcome


def _as_finished(submitted: Iterator[Any], window: Callable[[], int], wait: Callable[..., Any]) -> Iterator[Any]:
    running: set[Any] = set()
    while running := running | set(itertools.islice(submitted, max(0, window() - len(running)))):
        finished, running = wait(running, return_when="FIRST_COMPLETED")
        yield from finished


_on_this_thread = threading.local()


def _call_on_node(function: Callable[[Any], Any], job: Any, seconds: float, memory: int | None) -> Any:
    """Each Dask thread keeps a child process of its own, so the same limits hold on a cluster."""
    import distributed

    node = distributed.get_worker()
    if not hasattr(_on_this_thread, "worker"):
        _on_this_thread.worker = Worker(_threads_allowed(1))
    share = (node.memory_manager.memory_limit or psutil.virtual_memory().total) // node.state.nthreads
    return _on_this_thread.worker.call(function, job, Limits(seconds, memory or share))


def _threads_allowed(otherwise: int) -> int:
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return int(limit) if limit.isdecimal() else otherwise


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _gpus() -> list[str]:
    """The GPUs that this process may use, found without the second that importing torch costs."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in visible.split(",") if name not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    listed = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True)
    return listed.stdout.split() if listed.returncode == 0 else []
