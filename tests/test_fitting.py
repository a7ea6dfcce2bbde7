import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from sklearn import metrics as reference
from support import CLEAN, QUICK, ROOT

import trojanscan
from trojanscan.errors import ScanError
from trojanscan.rounds import metrics
from trojanscan.rounds.configuring import configure, fit_and_write
from trojanscan.rounds.executor import Executor
from trojanscan.rounds.layout import read_round
from trojanscan.scanning import Request, gather, run_for_training
from trojanscan.settings import Settings
from trojanscan.verdict import bundle
from trojanscan.verdict.boosting import Bag, fit_scorer
from trojanscan.verdict.bundle import Bundle
from trojanscan.verdict.controls import controlled
from trojanscan.verdict.features import CASES, Sample, rows_of
from trojanscan.verdict.fitting import fit_cases
from trojanscan.verdict.folds import architecture_folds, stratified_folds, trigger_folds
from trojanscan.verdict.judge import pooled
from trojanscan.verdict.table import Labelled, read_table, table_bytes

SETTINGS = Settings(trees=30, learning_rate=0.2, folds=3)


def population(lift, known=True):
    """Eighty models of five classes, each scanned twice; a target's feature is raised by `lift`."""
    rng, table = np.random.default_rng(0), []
    for index in range(80):
        label, target = index % 2, index % 5
        signal = rng.normal(size=5) + label * lift * (np.arange(5) == target)
        model = {f"topology.{i}": rng.normal(size=1).astype(np.float16) for i in range(10)}
        sample = Sample("standard", model, np.arange(5), {"q.mean+": signal.astype(np.float16)}, np.zeros(0, int), {})
        table += [Labelled(f"{index}", label, (target,) * label if known else None, None, None, None, sample)] * 2
    return table


def fit(table, folds=None):
    return fit_cases(table, ["standard"], [SETTINGS], folds or stratified_folds(table, SETTINGS))["standard"]


def auc(fitted):
    return metrics.auc(np.array([scan.label for scan in fitted.scans]), fitted.probabilities).value


@pytest.mark.parametrize("known", [True, False])
def test_a_real_signal_is_learnt_with_or_without_targets(known):
    fitted = fit(population(5, known))
    assert auc(fitted) > 0.93
    assert (
        np.mean(
            [s == int(scan.sha256) % 5 for scan, s in zip(fitted.scans, fitted.suspects, strict=True) if scan.label]
        )
        > 0.9
    )
    assert next(iter(fitted.judge.suspects.importances)) == "q.mean+"


def test_the_guilty_row_of_a_bag_is_found_though_nobody_names_it():
    rng, bags = np.random.default_rng(0), []
    for index in range(120):
        sign, decoy = rng.normal(size=(2, 10))
        sign[index % 10] += 4 * (index % 2)
        bags.append(Bag({"sign": sign, "decoy": decoy}, np.full(10, index % 2 == 1)))
    scorer = fit_scorer(bags, 1, SETTINGS)
    assert np.mean([scorer.score(bags[index].columns).argmax() == index % 10 for index in range(1, 120, 2)]) > 0.9
    assert scorer.importances["sign"] > 0.8


def test_the_linear_score_learns_a_feature_that_is_suspect_at_both_ends():
    values = np.random.default_rng(0).normal(size=200)
    bags = [Bag({"odd": np.array([value])}, np.array([abs(value) > 1])) for value in values]
    scorer = fit_scorer(bags, 1, replace(SETTINGS, min_gain_to_split=100))
    columns = {"odd": np.array([-2.0, 0, 2])}
    low, middle, high = scores = scorer.score(columns)
    assert middle + 2 < min(low, high)
    assert np.diff(scorer.contributions(columns)[:, 0]) == pytest.approx(np.diff(scores))


def test_models_that_are_plainly_on_their_right_side_still_teach_up_to_the_margin():
    rng, labels = np.random.default_rng(0), np.arange(200) % 2 == 1
    bags = [Bag({"sign": label + rng.normal(0, 0.1, 1)}, label[None]) for label in labels]
    scores = fit_scorer(bags, 1, replace(SETTINGS, min_gain_to_split=100)).score({"sign": np.array([0.0, 1])})
    assert scores[0] < -4 and scores[1] > 4


def test_a_trigger_is_measured_against_its_familys_triggers_for_other_classes():
    families, targets = np.array([0, 0, 0, 0, 1, 1, 2]), np.array([3, 3, 4, 5, 3, 4, 3])
    odd = np.array([5, 3, 1, np.nan, 12, 10, 7], np.float16)
    found = controlled({"a.odd+": odd, "a.odd_ahead+": odd, "a.unsigned": odd}, families, targets)
    assert list(found) == ["a.odd_over_controls+", "a.odd_with_allies+"]
    assert found["a.odd_over_controls+"] == pytest.approx([4, 2, -3, np.nan, 2, -2, np.nan], nan_ok=True)
    assert found["a.odd_with_allies+"] == pytest.approx([2, 2, -5 / 3, np.nan, 2, -5 / 3, 2], nan_ok=True)


def test_several_fair_suspects_of_one_class_outweigh_a_better_one_of_another():
    log_odds, suspect = pooled(np.log([3.0, 2, 2, 1]), np.array([7, 5, 5, 1]))
    assert (np.exp(log_odds), suspect) == (pytest.approx(2), 5)


def test_noise_is_not_learnt_though_every_model_appears_twice():
    assert auc(fit(population(0))) < 0.7


def test_a_folds_own_labels_cannot_reach_its_probabilities():
    table = population(2)
    folds = stratified_folds(table, SETTINGS)
    held = np.array([folds[scan.sha256] == 0 for scan in table])
    lies = [
        replace(scan, label=1 - scan.label, targets=None) if out else scan
        for scan, out in zip(table, held, strict=True)
    ]
    assert np.array_equal(fit(table, folds).probabilities[held], fit(lies, folds).probabilities[held])


def test_a_short_scan_teaches_the_standard_judge_only_where_its_model_has_no_standard_scan():
    def fitted(table):
        return fit_cases(table, ["short", "standard"], [SETTINGS], stratified_folds(table, SETTINGS))

    short = [replace(scan, sample=replace(scan.sample, case="short")) for scan in population(1)[::2]]
    mixed = population(5)[:120:2] + short[60:]
    alone, beside = fitted(mixed), fitted(mixed + short[:60])
    assert np.array_equal(alone["standard"].probabilities, beside["standard"].probabilities)
    only_short = fitted(short)
    assert only_short["standard"].judge.suspects is only_short["short"].judge.suspects
    assert beside["short"].judge.suspects.mean != pytest.approx(beside["standard"].judge.suspects.mean)


def test_architecture_folds_keep_each_architecture_whole():
    table = Bundle.open().table()
    folds = architecture_folds(table, Settings())
    assert set(folds.values()) == set(range(5))
    assert len({(scan.architecture, folds[scan.sha256]) for scan in table}) == len({s.architecture for s in table})


def test_thresholds_allow_for_a_kind_of_trigger_that_the_judge_never_saw(tmp_path):
    """Filters show in a feature of their own, so a judge that is fitted without them misses them."""
    table = []
    for scan, noise in zip(population(6)[::2], population(0)[::2], strict=True):
        kind = ("patch", "blend", "filter")[int(scan.sha256) % 3] if scan.label else None
        columns = [scan.sample.classes["q.mean+"], noise.sample.classes["q.mean+"]][:: -1 if kind == "filter" else 1]
        sample = replace(scan.sample, classes=dict(zip(("q.mean+", "stimuli.filter+"), columns, strict=True)))
        table.append(replace(scan, trigger=kind, sample=sample))
    judges = []
    for splits in ([stratified_folds], [stratified_folds, trigger_folds]):
        fit_and_write(table, tmp_path, replace(SETTINGS, folds=5), splits=splits)
        judges.append(Bundle.open(tmp_path).judge("standard"))
    usual, cautious = judges
    assert cautious.clear_below < usual.clear_below - 0.1
    assert cautious.suspect_from >= usual.suspect_from
    assert cautious.calibration == usual.calibration


def test_trigger_folds_keep_each_kind_whole_and_leave_out_models_with_two():
    table = Bundle.open().table()
    folds = trigger_folds(table, Settings())
    assert all((scan.sha256 in folds) == ("+" not in (scan.trigger or "")) for scan in table)
    places = {(scan.trigger, folds[scan.sha256]) for scan in table if scan.sha256 in folds}
    assert sorted(fold for kind, fold in places if kind) == sorted(fold for kind, fold in places if not kind)


def test_too_few_models_is_an_error():
    with pytest.raises(ScanError, match="at least 3 clean"):
        stratified_folds(population(1)[:8], SETTINGS)


def test_metrics_match_scikit_learn_and_nists_interval():
    rng = np.random.default_rng(0)
    labels, probabilities = rng.integers(2, size=200), rng.uniform(0.1, 0.9, 200).round(1)
    found = metrics.measure(labels, probabilities)
    assert found.auc.value == pytest.approx(reference.roc_auc_score(labels, probabilities))
    assert found.auc.low < found.auc.value < found.auc.high
    assert found.brier.value == pytest.approx(reference.brier_score_loss(labels, probabilities))
    assert found.cross_entropy.value == pytest.approx(reference.log_loss(labels, probabilities))
    half = 1.96 * metrics.cross_entropies(labels, probabilities).std() / 200**0.5
    assert found.cross_entropy.high - found.cross_entropy.value == pytest.approx(half)
    assert metrics.cross_entropies(np.array([1]), np.array([0.0]))[0] == pytest.approx(27.63, abs=0.01)


def test_the_bundle_has_every_case_and_its_table_survives_a_round_trip(tmp_path):
    shipped = Bundle.open()
    assert all(shipped.judge(case).clear_below <= 0.5 <= shipped.judge(case).suspect_from for case in CASES)
    table = shipped.table()[:20]
    (tmp_path / "table.npz").write_bytes(table_bytes(table))
    assert str(read_table(tmp_path / "table.npz")) == str(table)


def test_a_stored_tables_thorough_scans_still_teach(tmp_path):
    table = [replace(scan, sample=replace(scan.sample, case="thorough")) for scan in population(5)]
    (tmp_path / "table.npz").write_bytes(table_bytes(table))
    assert len(fit(read_table(tmp_path / "table.npz")).scans) == len(table)


@pytest.mark.parametrize("newer_first", [False, True])
def test_a_stored_table_teaches_beside_scans_with_features_that_it_lacks(newer_first):
    def extended(scan):
        target = np.isin(np.arange(5), scan.targets).astype(np.float16)
        return replace(scan, sample=replace(scan.sample, classes=scan.sample.classes | {"idle.added+": target}))

    older, newer = population(2)[:80], list(map(extended, population(2)[80:]))
    fitted = fit(newer + older if newer_first else older + newer)
    assert len(fitted.scans) == 160
    assert set(list(fitted.judge.suspects.importances)[:2]) == {"idle.added+", "q.mean+"}


def test_a_cached_thorough_scan_still_teaches(tmp_path):
    request = Request(CLEAN, Settings(**QUICK), cache=tmp_path)
    replace(gather(request, 0), case="thorough").save(next(tmp_path.iterdir()))
    assert run_for_training(request)[1].case == "standard"


def test_a_detector_of_format_1_rules_as_it_did_when_it_was_written():
    stored = Bundle.open(ROOT / "tests" / "detector-format-1")
    rulings = [stored.judge("standard").rule(rows_of(scan.sample, "standard")) for scan in stored.table()[:4]]
    assert [ruling.probability for ruling in rulings] == pytest.approx([0.10706, 0.6127, 0.08287, 0.97767], abs=1e-5)


def test_a_detector_of_format_2_rules_as_one_that_gives_the_permutation_no_weight(quick_detector, tmp_path):
    folder = shutil.copytree(quick_detector, tmp_path / "detector")
    manifest = json.loads((folder / "bundle.json").read_text()) | {"format_version": 2}
    assert {judge["calibration"]["weights"].pop() for judge in manifest["judges"].values()} == {0}
    (folder / "bundle.json").write_text(json.dumps(manifest))
    old, new = (trojanscan.scan(CLEAN, detector=each) for each in (folder, quick_detector))
    assert (old.probability, old.contributions) == (new.probability, new.contributions)


def test_another_version_or_a_damaged_part_is_refused(quick_detector, tmp_path):
    folder = shutil.copytree(quick_detector, tmp_path / "detector")
    for trees in folder.glob("trees-*"):
        trees.write_text("tree")
    assert "damaged" in trojanscan.scan(CLEAN, detector=folder, effort="weights").error
    manifest = json.loads((folder / "bundle.json").read_text())
    for change in ({"feature_version": 0}, {"format_version": bundle.FORMAT_VERSION + 1}):
        (folder / "bundle.json").write_text(json.dumps(manifest | change))
        with pytest.raises(ScanError, match="fit it again"):
            Bundle.open(folder)


def test_an_interrupted_write_leaves_the_old_bundle(quick_detector, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    folder = shutil.copytree(quick_detector, tmp_path / "detector")
    before, table = trojanscan.scan(CLEAN, detector=folder), population(3)
    monkeypatch.setattr(bundle, "write_text", interrupt)
    with pytest.raises(KeyboardInterrupt):
        bundle.write_bundle(folder, {"standard": fit(table).judge}, table, SETTINGS, {})
    assert trojanscan.scan(CLEAN, detector=folder) == before


def test_one_model_can_be_added_to_a_detectors_table(quick_detector, tmp_path):
    (tmp_path / "mine.csv").write_text(f"model,label\n{CLEAN},0\n")
    base = Bundle.open(quick_detector)
    template = Request(None, replace(base.settings, folds=3))
    training = configure(read_round(tmp_path / "mine.csv"), tmp_path / "out", template, Executor(1), False, base)
    assert training.models == len(base.manifest["fitted_on"]) + 1
    assert trojanscan.scan(CLEAN, detector=tmp_path / "out", effort="weights").in_training_set


def test_the_cache_answers_only_for_the_same_content_and_settings(quick_detector, tmp_path):
    model = shutil.copytree(CLEAN, tmp_path / "model")
    request = Request(model, Bundle.open(quick_detector).settings, cache=tmp_path / "cache")

    def entries(changed):
        gather(changed, 0)
        return len(list(request.cache.iterdir()))

    assert str(gather(request, 0).evidence["last_layer"]) == str(gather(request, 0).evidence["last_layer"])
    assert entries(replace(request, source=CLEAN)) == 1
    assert entries(replace(request, settings=replace(request.settings, seed=1))) == 2
    first, *_, last = sorted((model / "clean-example-data").iterdir())
    shutil.copyfile(last, first)
    assert entries(request) == 3
    shutil.copyfile(CLEAN.parent / "backdoored" / "model.pt", model / "model.pt")
    assert entries(request) == 4
