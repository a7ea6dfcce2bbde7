import contextlib
import json
import os
import subprocess
import sys
import time

import distributed
import jobs
from support import ROOT

from trojanscan.rounds.executor import Executor
from trojanscan.rounds.worker import Failure


def test_a_job_that_hangs_hoards_or_crashes_costs_only_its_own_result():
    work = ["hang", "a", "hoard", "b", "crash", "raise", "c"]
    results = dict(Executor(workers=2, seconds=4, memory=2**28).run(jobs.act, work, ""))
    assert [results[i][0] for i in (1, 3, 6)] == ["a", "b", "c"]
    for index, cause in {0: "without an answer", 2: "memory", 4: "status 7", 5: "no good"}.items():
        assert isinstance(results[index], Failure) and cause in results[index].message


def test_workers_are_reused_capped_and_given_a_gpu_each(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)  # the cap must be the executor's own
    results = [result for _, result in Executor().run(jobs.act, range(40), "")]
    assert sorted(result[0] for result in results) == list(range(40))
    assert len({pid for _, pid, _, _ in results}) == 2
    assert {gpu for *_, gpu in results} == {"3", "5"}
    assert int(results[0][2]) <= max(1, os.cpu_count() // 2)


@contextlib.contextmanager
def started(module, *flags):
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"}
    command = [sys.executable, "-m", f"distributed.cli.{module}", "--host=127.0.0.1", "--no-dashboard", *flags]
    with subprocess.Popen([*command, "--dashboard-address=127.0.0.1:0"], env=environment) as process:
        try:
            yield process
        finally:
            process.kill()


def test_killing_a_cluster_worker_loses_and_doubles_nothing(tmp_path):
    contact = tmp_path / "scheduler.json"
    with contextlib.ExitStack() as stack:
        stack.enter_context(started("dask_scheduler", "--port=0", f"--scheduler-file={contact}"))
        flags = f"--scheduler-file={contact}", "--nthreads=1", "--no-nanny", f"--local-directory={tmp_path}"
        workers = [stack.enter_context(started("dask_worker", *flags)) for _ in range(2)]
        for _ in range(600):
            if not contact.exists():
                time.sleep(0.1)
        with distributed.Client(scheduler_file=str(contact), timeout=60) as client:
            client.wait_for_workers(2, timeout=60)
        results = []
        for result in Executor(scheduler=json.loads(contact.read_text())["address"]).run(
            jobs.square_slowly, range(16), ""
        ):
            results.append(result)
            if len(results) == 4:
                workers[0].kill()
    assert sorted(results) == [(number, number * number) for number in range(16)]
