import gc
import json
import os
import pickle

import pytest
from filelock import FileLock
from hypothesis import settings
from support import BACKDOORED, QUICK, ROUND_FLAGS

import trojanscan
from trojanscan.cli import main

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")
# dcor compiles itself on import. It is the reference for only ten numbers, so its code need not be optimised.
os.environ["NUMBA_OPT"] = "0"


def pytest_collection_finish():
    """The imported libraries hold a great many objects, which every full garbage collection would walk through."""
    gc.freeze()


@pytest.fixture(scope="session")
def once(tmp_path_factory, worker_id):
    """Calls a function in the first test process that asks, and gives its result to the others."""
    own = tmp_path_factory.getbasetemp()
    shared = own if worker_id == "master" else own.parent

    def result_of(name, make):
        path = shared / f"{name}.pickle"
        with FileLock(shared / f"{name}.lock"):
            if not path.exists():
                path.write_bytes(pickle.dumps(make()))
            return pickle.loads(path.read_bytes())

    return result_of


@pytest.fixture(scope="session", autouse=True)
def private_cache(once, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(once("cache", lambda: tmp_path_factory.mktemp("cache"))))
        yield


@pytest.fixture(scope="session")
def suspected(once):
    return once("suspected", lambda: trojanscan.scan(BACKDOORED))


@pytest.fixture(scope="session")
def made_round(once, tmp_path_factory):
    def make():
        root = tmp_path_factory.mktemp("made") / "round"
        assert main(["make-round", str(root), "--seed", "5", *ROUND_FLAGS]) == 0
        return root

    return once("round", make)


@pytest.fixture(scope="session")
def quick_settings(tmp_path_factory):
    path = tmp_path_factory.mktemp("settings") / "metaparameters.json"
    path.write_text(json.dumps(QUICK))
    return path


@pytest.fixture(scope="session")
def quick_detector(once, made_round, quick_settings, tmp_path_factory):
    """A detector with a tiny budget, for tests of everything but accuracy."""

    def make():
        out = tmp_path_factory.mktemp("detector")
        assert main(["train", str(made_round), "--out", str(out), "--metaparameters", str(quick_settings)]) == 0
        return out

    return once("detector", make)
