"""Scans many models through the executor."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from trojanscan.rounds.executor import Executor
from trojanscan.rounds.worker import Failure
from trojanscan.scanning import Request, run_scan
from trojanscan.verdict.result import NOT_SCANNED, Verdict

# A scan keeps to its timeout by itself. One that is stuck in the model's own code is stopped this much later.
GRACE_SECONDS = 30


def scan_all(requests: Sequence[Request], executor: Executor) -> Iterator[tuple[int, Verdict]]:
    """Each request's index and verdict, as they finish. A model that fails gets `not-scanned`."""
    if requests and requests[0].timeout:
        executor = replace(executor, seconds=requests[0].timeout + GRACE_SECONDS)
    for index, outcome in executor.run(run_scan, requests, "scanning"):
        if isinstance(outcome, Failure):
            outcome = Verdict(requests[index].name, NOT_SCANNED, error=outcome.message)
        yield index, outcome
