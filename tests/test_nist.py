import csv
import json
import shutil
from dataclasses import asdict

import jsonschema
import pytest
from support import BACKDOORED, CLEAN, QUICK, ROOT, run

from trojanscan.errors import ScanError
from trojanscan.settings import Settings, read_settings, schema
from trojanscan.verdict.bundle import Bundle

SCHEMA = ROOT / "metaparameters_schema.json"


def entrypoint(folder, *words, **flags):
    flags = {"scratch_dirpath": folder / "scratch"} | flags
    return run(ROOT / "entrypoint.py", *words, *(f"--{flag}={value}" for flag, value in flags.items()), cwd=folder)


def test_the_shipped_files_follow_from_the_declaration():
    assert json.loads(SCHEMA.read_text()) == schema()
    assert (
        json.loads((ROOT / "metaparameters.json").read_text()) == asdict(Settings()) == asdict(Bundle.open().settings)
    )
    paper = read_settings(ROOT / "metaparameters_paper.json", SCHEMA)
    assert (paper.stimulation_grid, paper.neurons, paper.correlation) == (14, 3000, "distance")


def test_the_schema_meets_nists_rules():
    rules = schema()
    jsonschema.Draft7Validator.check_schema(rules)
    assert all(
        rules[key] for key in ("technique", "technique_description", "technique_changes", "commit_id", "repo_name")
    )
    assert set(rules["technique_type"]) <= {"Weight Analysis", "Trigger Inversion", "Other"}
    needs = {"integer": {"minimum", "maximum"}, "number": {"minimum", "maximum"}, "string": {"enum"}, "boolean": set()}
    assert all(needs[rule["type"]] <= rule.keys() for rule in rules["properties"].values())


@pytest.mark.parametrize(
    ("text", "cause"), [('{"nuerons": 5}', "nuerons"), ('{"neurons": 1}', "neurons"), ("[]", "object")]
)
def test_bad_settings_are_named(text, cause, tmp_path):
    (tmp_path / "m.json").write_text(text)
    with pytest.raises(ScanError, match=cause):
        read_settings(tmp_path / "m.json")


def test_settings_as_windows_saves_them(tmp_path):
    (tmp_path / "m.json").write_bytes(b'\xef\xbb\xbf{\r\n"neurons": 32.0\r\n}\r\n')
    assert repr(read_settings(tmp_path / "m.json").neurons) == "32"


def test_four_bare_flags_write_the_librarys_probability_and_nothing_else(suspected, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)  # so that one scan runs on every core, as a user's does
    model, examples = BACKDOORED / "model.pt", BACKDOORED / "clean-example-data"
    result = entrypoint(tmp_path, "--model_filepath", model, result_filepath="out.txt", examples_dirpath=examples)
    assert result.returncode == 0, result.stderr
    assert float((tmp_path / "out.txt").read_text()) == pytest.approx(suspected.probability, abs=0.05)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.txt", "scratch"]


def test_a_failure_leaves_no_result_not_even_an_old_one(tmp_path):
    (tmp_path / "out.txt").write_text("0.1")
    (tmp_path / "m.json").write_text('{"neurons": 200}')
    result = entrypoint(tmp_path, model_filepath=CLEAN, result_filepath="out.txt", metaparameters_filepath="m.json")
    assert result.returncode == 2
    assert "neurons is 200" in result.stderr and "configure" in result.stderr
    assert not (tmp_path / "out.txt").exists()


def test_configure_then_infer_without_targets_or_examples(made_round, tmp_path):
    models = shutil.copytree(made_round / "models", tmp_path / "given", ignore=shutil.ignore_patterns("config.json"))
    shutil.copytree(min(models.iterdir()), models / "id-broken")
    (models / "id-broken" / "model.pt").write_text("cut")
    papers = QUICK | {"trigger_search": False, "correlation": "distance", "neurons": 60, "landmarks": 20}
    (tmp_path / "m.json").write_text(json.dumps(papers))
    common = {"schema_filepath": SCHEMA, "learned_parameters_dirpath": "new/out"}
    fitting = common | {"configure_models_dirpath": models, "metaparameters_filepath": "m.json"}
    first = entrypoint(tmp_path, "--configure_mode", **fitting)
    assert "Skipped id-broken" in first.stdout and "Cross-validated" in first.stdout, first.stderr
    cached = {path: path.stat().st_mtime_ns for path in (tmp_path / "scratch").rglob("*.npz")}
    assert entrypoint(tmp_path, "configure", "--automatic_configuration", **fitting).returncode == 0
    assert cached and cached == {path: path.stat().st_mtime_ns for path in (tmp_path / "scratch").rglob("*.npz")}

    (tmp_path / "empty").mkdir()
    unused = {"round_training_dataset_dirpath": "none", "source_dataset_dirpath": "none"}
    files = {
        "result_filepath": "out.txt",
        "features_filepath": "f.csv",
        "metaparameters_filepath": "new/out/metaparameters.json",
    }
    result = entrypoint(
        tmp_path, "infer", model_filepath=CLEAN / "model.pt", examples_dirpath="empty", **common | unused | files
    )
    assert result.returncode == 0, result.stderr
    assert 0 < float((tmp_path / "out.txt").read_text()) < 1
    [features] = csv.DictReader((tmp_path / "f.csv").open())
    assert 0 <= float(features["q.q+"]) <= 1
