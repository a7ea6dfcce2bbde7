"""Damaged checkpoints load or raise ScanError, and nothing else. FUZZ_EXAMPLES sets the length of a run."""

import io
import os
import pickle
import pickletools
import zipfile

import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from loading.kit import exported, pixels, tiny

from trojanscan.errors import ScanError
from trojanscan.loading.checkpoint import read_checkpoint
from trojanscan.loading.options import LoadOptions
from trojanscan.loading.subject import open_subject

SETTINGS = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 100)),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def written(content, **options):
    data = io.BytesIO()
    torch.save(content, data, **options)
    return data.getvalue()


ARCHIVE = written(tiny())
SEEDS = {
    "archive": ARCHIVE,
    "legacy": written(tiny(), _use_new_zipfile_serialization=False),
    "state dict": written({"model": tiny().state_dict(), "epoch": 1}, _use_new_zipfile_serialization=False),
    "plain": pickle.dumps(tiny()),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "model.pt"


def check(path, data):
    path.write_bytes(data)
    try:
        subject = open_subject(path, options=LoadOptions(size=(8, 8)))
    except ScanError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert not any(weight.isnan().any() for weight in subject.weights.values())
        assert subject.classifier is not None or subject.skipped


@pytest.fixture(scope="module")
def seeds(path):
    return SEEDS | {"onnx": exported(tiny(), path.parent, pixels(1, 3, 8, 8)).read_bytes()}


@pytest.mark.parametrize("name", [*SEEDS, "onnx"])
@seed(0)
@SETTINGS
@given(random=st.randoms(use_true_random=True))
def test_damaged_bytes(name, seeds, path, random):
    data = bytearray(seeds[name])
    for _ in range(random.randint(1, 3)):
        start = random.randrange(len(data))
        data[start : start + random.choice([1, 1, 1, 4])] = random.randbytes(random.choice([1, 1, 1, 0]))
    check(path, data)


@seed(0)
@SETTINGS
@given(random=st.randoms(use_true_random=True))
def test_values_of_the_wrong_kind(path, random):
    """Swapping whole values keeps the pickle well formed, so the damage reaches the layers."""
    with zipfile.ZipFile(io.BytesIO(ARCHIVE)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    program = members["archive/data.pkl"]
    steps = list(pickletools.genops(program))
    ends = [start for _, _, start in steps[1:]] + [None]
    parts = [program[start:end] for (_, _, start), end in zip(steps, ends, strict=True)]
    values = [index for index, (op, _, _) in enumerate(steps) if not op.stack_before and op.stack_after]
    values = [index for index in values if steps[index][0].name != "MARK"]
    for index in random.sample(values, random.randint(1, 3)):
        parts[index] = parts[random.choice(values)]
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in (members | {"archive/data.pkl": b"".join(parts)}).items():
            archive.writestr(name, content)
    check(path, data.getvalue())


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@seed(0)
@SETTINGS
@given(PLAIN, st.integers(1, 5))
def test_plain_data_reads_as_pickle_reads_it(value, protocol):
    assert read_checkpoint(io.BytesIO(pickle.dumps([value], protocol)), "file").content == [value]
