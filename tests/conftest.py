import json

import pytest
from hypothesis import settings
from support import BACKDOORED, QUICK, ROUND_FLAGS

import trojanscan
from trojanscan.cli import main

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def suspected():
    return trojanscan.scan(BACKDOORED)


@pytest.fixture(scope="session")
def made_round(tmp_path_factory):
    root = tmp_path_factory.mktemp("made") / "round"
    assert main(["make-round", str(root), "--seed", "5", *ROUND_FLAGS]) == 0
    return root


@pytest.fixture(scope="session")
def quick_settings(tmp_path_factory):
    path = tmp_path_factory.mktemp("settings") / "metaparameters.json"
    path.write_text(json.dumps(QUICK))
    return path


@pytest.fixture(scope="session")
def quick_detector(made_round, quick_settings, tmp_path_factory):
    """A detector with a tiny budget, for tests of everything but accuracy."""
    out = tmp_path_factory.mktemp("detector")
    assert main(["train", str(made_round), "--out", str(out), "--metaparameters", str(quick_settings)]) == 0
    return out
