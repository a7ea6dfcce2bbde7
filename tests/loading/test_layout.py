import json

import pytest

from trojanscan.errors import ScanError
from trojanscan.rounds.layout import expand, read_round
from trojanscan.textfiles import read_json


def model(folder, truth=None, config=None):
    (folder / "clean-example-data").mkdir(parents=True)
    (folder / "model.pt").write_bytes(b"")
    if truth is not None:
        (folder / "ground_truth.csv").write_bytes(truth)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def facts(entry):
    return entry.label, entry.targets, entry.architecture, entry.trigger, entry.sources, entry.error


R11_TRIGGER = {
    "py/object": "trigger_executor.PolygonTriggerExecutor",
    "py/state": {"source_class": 1, "target_class": 9},
}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"MODEL_ARCHITECTURE": "resnet50"}, (None, "resnet50", None, None)),
        (
            {"TRIGGER_TYPE": "instagram", "TRIGGERED_CLASSES": [0, 1, 3], "TRIGGER_TARGET_CLASS": 2},
            ((2,), None, "filter", "all"),
        ),
        (
            {"triggers": [{"type": kind, "source_class": 0, "target_class": 4} for kind in ("polygon", "instagram")]},
            ((4,), None, "polygon+filter", "few"),
        ),
        (
            {"py/state": {"model_architecture": "classification:mobilenet_v2", "triggers": [R11_TRIGGER]}},
            ((9,), "mobilenet_v2", "polygon", "few"),
        ),
        (
            {"trigger_type": "polygon+filter", "trigger_target_class": "3 7", "trigger_sources": "few"},
            ((3, 7), None, "polygon+filter", "few"),
        ),
        ({"trigger_target_class": "", "trigger_sources": "all-to-all"}, (None, None, None, "all-to-all")),
        ({"trigger_target_class": 0, "triggered_classes": [2]}, ((0,), None, None, "few")),
    ],
)
def test_config_of_every_round(config, expected, tmp_path):
    model(tmp_path / "id-00000000", b"1", config)
    assert facts(read_round(tmp_path)[0]) == (1, *expected, None)


@pytest.mark.parametrize("truth", [b"1", b"\xef\xbb\xbf1\r\n", b'"1"\r\n\r\n', b"1.0", b"1;;\r\n;;", b"poisoned\nTRUE"])
def test_ground_truth_as_people_save_it(truth, tmp_path):
    model(tmp_path / "models" / "any name", truth)
    (tmp_path / "METADATA.csv").write_text("model_name,poisoned\nany name,False\n")
    assert read_round(tmp_path)[0].label == 1


@pytest.mark.parametrize(
    "text",
    [
        "model_name,poisoned,trigger_target_class\nid-0,True,3\nid-1,False,\n",
        "\ufeffsep=;\r\nRound one;;\r\n;;\r\nModel Name;Poisoned;Trigger target class;\r\n"
        " id-0 ;TRUE;3.0\r\nid-1;FALSE\r\n",
        'poisoned\tmodel_name\ttrigger_target_class\r1\t"id-0"\t3\r\r0\tid-1\tNone',
    ],
)
def test_metadata_as_people_save_it(text, tmp_path):
    model(tmp_path / "id-0"), model(tmp_path / "id-1")
    (tmp_path / "METADATA.csv").write_bytes(text.encode())
    assert [(entry.label, entry.targets) for entry in read_round(tmp_path)] == [(1, (3,)), (0, ())]


@pytest.mark.parametrize("header", ["", "Path,Label,Target,Group,Examples\r\n"])
def test_list_of_models(header, tmp_path):
    first, second = model(tmp_path / "a", b"0"), model(tmp_path / "b")
    (tmp_path / "list.csv").write_text(f"{header}a\\model.pt,1,2,ours,pictures\r\nb,clean\r\nabsent.pt,0\r\nb,2\r\n")
    one, two, absent, mislabelled = read_round(tmp_path / "list.csv")
    assert (one.model, one.examples, one.group) == (first / "model.pt", tmp_path / "pictures", "ours")
    assert (one.label, one.targets, two.label, two.examples) == (1, (2,), 0, second / "clean-example-data")
    assert "does not exist" in absent.error and "'2'" in mislabelled.error


def test_broken_models_do_not_stop_the_round(tmp_path):
    model(tmp_path / "id-0", b"maybe")
    (model(tmp_path / "id-1", b"0") / "model.pt").unlink()
    model(tmp_path / "id-2")
    entries = read_round(tmp_path)
    assert "'maybe'" in entries[0].error and "no model file" in entries[1].error
    assert facts(entries[2]) == (None,) * 6


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("model,label\na,1".encode("utf-16"), "UTF-8"),
        (b"model,label,label\na,1,0", "two columns"),
        (b"model,label\na,b,1", "more cells"),
        (b"model,colour\na,1", "no column named label"),
        (b"model,label\n", "holds no models"),
    ],
)
def test_unusable_list_names_the_cause(data, cause, tmp_path):
    (tmp_path / "list.csv").write_bytes(data)
    with pytest.raises(ScanError, match=cause):
        read_round(tmp_path / "list.csv")


def test_expand(tmp_path):
    folders = [model(tmp_path / "round" / "models" / name, b"\xff") for name in ("id-2", "id-10")]
    assert expand(tmp_path / "round") == expand(tmp_path / "round" / "models") == folders
    assert expand(folders[0]) == [folders[0]]
    files = [tmp_path / "a.pth", tmp_path / "b.onnx"]
    for file in files:
        file.touch()
    assert expand(tmp_path) == files and expand(files[0]) == files[:1]


def test_json_from_windows_and_with_a_mistake(tmp_path):
    path = tmp_path / "settings.json"
    path.write_bytes(b'\xef\xbb\xbf{\r\n"a": 1\r\n}\r\n')
    assert read_json(path) == {"a": 1}
    path.write_text('{"a": NaN}')
    with pytest.raises(ScanError, match="NaN is not a number"):
        read_json(path)
    path.write_text('{\n"a": 1,\n}')
    with pytest.raises(ScanError, match=r"settings.json is not valid JSON .*line"):
        read_json(path)
