import csv
import hashlib
import json
import shutil

import pytest
import torch
from support import BACKDOORED, CLEAN, TARGET, demo_module, run

from trojanscan.cli import main
from trojanscan.report.scores import write_scores
from trojanscan.report.text import verdict_text
from trojanscan.rounds.evaluation import Score
from trojanscan.verdict.result import Verdict, exit_status


def test_one_bad_model_does_not_stop_a_batch(tmp_path, capsys):
    (tmp_path / "cut.pt").write_bytes((CLEAN / "model.pt").read_bytes()[:2000])
    status = main(["scan", str(tmp_path / "cut.pt"), str(BACKDOORED), "--json"])
    broken, found = map(json.loads, capsys.readouterr().out.splitlines())
    assert status == 1
    assert (broken["verdict"], broken["probability"]) == ("not-scanned", None)
    assert "\n" not in broken["error"] and "cut.pt" in broken["error"]
    assert (found["model"], found["suspect_class"], found["skipped"], found["error"]) == (
        str(BACKDOORED),
        TARGET,
        [],
        None,
    )
    assert found["sha256"] == hashlib.sha256((BACKDOORED / "model.pt").read_bytes()).hexdigest()


def test_exit_statuses_take_precedence_in_order():
    words = ["backdoor-suspected", "not-scanned", "inconclusive", "no-backdoor-found"]
    assert [exit_status(words[i:]) for i in range(4)] == [1, 2, 3, 0]
    assert [exit_status(words[i:], "suspected") for i in range(4)] == [1, 2, 0, 0]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--detector", "nowhere"], "bundle.json"),
        (["--examples", "nowhere"], "do not exist"),
        (["--report", "m.pt"], ".html"),
    ],
)
def test_a_mistake_is_one_line_and_status_two(flags, cause, capsys):
    assert main(["scan", str(CLEAN), *flags]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


def test_help_imports_nothing_heavy():
    result = run("-X", "importtime", "-m", "trojanscan", "scan", "--help")
    assert "--examples" in result.stdout
    assert "torch" not in result.stderr and "numpy" not in result.stderr


def test_a_file_that_tried_to_run_code_is_never_cleared(tmp_path, capsys):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    shutil.copytree(CLEAN, tmp_path / "model")
    net = demo_module(CLEAN)
    net.extra = Payload()
    torch.save(net, tmp_path / "model" / "model.pt")
    assert main(["scan", str(tmp_path / "model")]) in (2, 3)
    assert "open" in capsys.readouterr().out
    assert not (tmp_path / "ran").exists()


def test_names_stay_text_in_the_terminal_and_in_spreadsheets(tmp_path):
    assert "\x1b" not in verdict_text(Verdict("\x1b[2Jm", "inconclusive", 0.5, 1, "\x1b[Hcat", reasons=["\x1b"]))
    write_scores([Score("=1+1", 1, 0.5, "inconclusive")], tmp_path / "scores.csv")
    assert next(csv.DictReader((tmp_path / "scores.csv").open()))["model"] == "'=1+1"


def test_evaluate_counts_failures_and_training_models(made_round, quick_detector, tmp_path, capsys):
    root = shutil.copytree(made_round, tmp_path / "round")
    first = min((root / "models").iterdir())
    (first / "model.pt").write_text("not a model")
    outputs = ["--scores", tmp_path / "scores.csv", "--report", tmp_path / "page.html"]
    assert main(list(map(str, ["evaluate", root, "--detector", quick_detector, "--limit", 8, "--json", *outputs]))) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["overall"]["models"], result["failures"], result["in_training_set"]) == (8, 1, 7)
    assert first.name in result["misses"]
    assert list(result["breakdowns"]["architecture"]) == ["mlp"]
    rows = list(csv.DictReader((tmp_path / "scores.csv").open()))
    assert (len(rows), rows[0]["probability"], rows[0]["verdict"]) == (8, "0.5", "not-scanned")
    assert "ROC curve" in (tmp_path / "page.html").read_text()
