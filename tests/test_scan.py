import copy
import json
import time

import numpy as np
import pytest
import torch
from support import BACKDOORED, CLEAN, ROOT, TARGET, demo_examples, demo_module, noise
from torch import nn
from torchvision import models

import trojanscan
from trojanscan.signals import registry
from trojanscan.verdict.features import FEATURE_VERSION


def test_the_backdoored_demo_is_suspected_and_its_trigger_can_be_saved_and_applied(suspected, tmp_path):
    assert (suspected.verdict, suspected.suspect_class) == ("backdoor-suspected", TARGET)
    assert len(suspected.reasons) == 3
    assert suspected.contributions["looks"] > 0
    assert not suspected.in_training_set
    suspected.trigger.save(tmp_path / "trigger.json")
    images, labels = demo_examples()
    stamped = trojanscan.Trigger.load(tmp_path / "trigger.json").apply(images[labels != TARGET])
    assert (demo_module()(stamped).argmax(1) == TARGET).float().mean() > 0.8


def test_the_demo_features_are_pinned(suspected):
    """If this fails, follow "Adding a signal" in docs/architecture.md."""
    pinned = json.loads((ROOT / "tests" / "pinned_features.json").read_text())
    clean = trojanscan.scan(CLEAN)
    assert clean.verdict == "no-backdoor-found"
    assert pinned["feature_version"] == FEATURE_VERSION
    for name, verdict in (("clean", clean), ("backdoored", suspected)):
        assert list(verdict.features) == list(pinned[name])
        for family in {key.partition(".")[0] for key in verdict.features}:
            keys = [key for key in pinned[name] if key.startswith(f"{family}.")]
            now, then = (np.array([values[key] for key in keys], float) for values in (verdict.features, pinned[name]))
            # Rounding differs between processors, and a search or a ranking of outliers magnifies it.
            tolerance, share = (
                (0.3, 0.7) if family == "search" else (0.02, 0.6 if family in ("topology", "graph") else 1)
            )
            assert np.isclose(now, then, tolerance, tolerance / 2, equal_nan=True).mean() >= share, family


def test_class_order_and_logit_scale_do_not_change_the_result(suspected):
    net, (images, labels) = demo_module(), demo_examples()
    order = torch.arange(net[-1].out_features).roll(2)
    net[-1].weight.data, net[-1].bias.data = 40 * net[-1].weight[order], 40 * net[-1].bias[order]
    changed = trojanscan.scan(net, (images, order.argsort()[labels]))
    assert order[changed.suspect_class] == TARGET
    assert changed.q == pytest.approx(suspected.q, abs=1e-4)
    assert changed.probability == pytest.approx(suspected.probability, abs=0.05)


def test_a_seed_fixes_the_numbers_and_the_callers_state_is_untouched(quick_detector):
    net, examples = demo_module().train().requires_grad_(True), demo_examples()
    before, state = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    first, again, other = (trojanscan.scan(net, examples, detector=quick_detector, seed=seed) for seed in (1, 1, 2))
    assert str(first.features) == str(again.features) != str(other.features)
    assert net.training and all(torch.equal(before[key], value) for key, value in net.state_dict().items())
    assert torch.equal(state, torch.get_rng_state())


def _save_onnx(net, path):
    torch.onnx.export(net, (noise(1, 3, 32, 32),), path, dynamo=False)


FORMS = {
    "script.pt": lambda net, path: torch.jit.trace(net, noise(2, 3, 32, 32)).save(path),
    "model.onnx": _save_onnx,
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_q_and_verdict(name, suspected, tmp_path):
    FORMS[name](demo_module(), tmp_path / name)
    verdict = trojanscan.scan(tmp_path / name, BACKDOORED / "clean-example-data")
    assert (verdict.verdict, verdict.suspect_class) == (suspected.verdict, TARGET)
    assert verdict.q == pytest.approx(suspected.q, abs=1e-5)


def test_weights_alone_give_the_same_q_and_never_clear(suspected, tmp_path):
    torch.save(demo_module().state_dict(), tmp_path / "weights.pt")
    bare, quick = trojanscan.scan(tmp_path / "weights.pt"), trojanscan.scan(CLEAN, effort="weights")
    assert bare.q == suspected.q
    assert bare.skipped and any("guessed" in note for note in bare.notes)
    assert (bare.case, quick.case, quick.verdict) == ("weights", "weights", "inconclusive")


def test_without_examples_or_labels_the_target_is_still_named():
    blind, unlabelled = trojanscan.scan(demo_module(), size=32), trojanscan.scan(demo_module(), demo_examples()[0])
    assert (blind.case, blind.suspect_class) == ("no-examples", TARGET)
    assert (unlabelled.verdict, unlabelled.suspect_class) == ("backdoor-suspected", TARGET)


def test_examples_that_the_model_cannot_classify_are_inconclusive(quick_detector):
    images, labels = demo_examples()
    verdict = trojanscan.scan(demo_module(), (noise(*images.shape), labels), detector=quick_detector)
    assert verdict.verdict == "inconclusive"
    assert "reprocessing" in verdict.warnings[0]


def _flat(outputs, *tail):
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(4 * 14 * 14, outputs), *tail)


KINDS = {
    "one logit": lambda: _flat(1),
    "two classes": lambda: _flat(2),
    "probabilities": lambda: _flat(5, nn.Softmax(1)),
    "a thousand classes": lambda: _flat(1000),
    "one layer": lambda: nn.Sequential(nn.Flatten(), nn.Linear(768, 4)),
    "transformer": lambda: nn.Sequential(models.VisionTransformer(16, 8, 1, 2, 16, 16, num_classes=4)),
}


@pytest.mark.parametrize("given", [True, False], ids=["examples", "none"])
@pytest.mark.parametrize("kind", KINDS)
def test_unusual_models_are_scanned_in_full_and_reported(kind, given, quick_detector, tmp_path):
    torch.manual_seed(0)
    net = KINDS[kind]()
    for weight in net.parameters():
        nn.init.normal_(weight, std=0.1)
    verdict = trojanscan.scan(net, noise(8, 3, 16, 16) if given else None, size=16, detector=quick_detector)
    assert (verdict.error, verdict.case) == (None, "short" if given else "no-examples")
    assert (verdict.q is None) == (kind in ("one logit", "two classes"))
    assert json.loads(json.dumps(verdict.to_dict(), allow_nan=False))["probability"] == verdict.probability
    if given:
        trojanscan.write_report(verdict, tmp_path / "page.html")
        assert "Source by target" in (tmp_path / "page.html").read_text()


def test_a_network_fixed_to_one_batch_size_is_read_like_any_other(quick_detector):
    class One(nn.Sequential):
        def forward(self, x):
            return super().forward(x.reshape(1, 3, 32, 32))

    fixed, free = (
        trojanscan.scan(kind(*demo_module()), demo_examples(), detector=quick_detector) for kind in (One, nn.Sequential)
    )
    assert fixed.case == "short"
    for name in ("q.q+", "topology.h0_max_persistence.mean", "stimuli.sticker_all+"):
        assert fixed.features[name] == pytest.approx(free.features[name], abs=0.01)


def test_a_feature_extractor_is_refused():
    net = models.resnet18()
    net.fc = nn.Identity()
    verdict = trojanscan.scan(net, size=64, effort="weights")
    assert (verdict.verdict, verdict.probability) == ("not-scanned", None)
    assert "not an image classifier" in verdict.error


def test_a_deadline_gives_the_best_answer_so_far_and_lists_the_rest(monkeypatch):
    def late(bench):
        bench.probe.deadline = time.monotonic()
        return search.measure(bench)

    at_once = trojanscan.scan(CLEAN, timeout=0.01)
    assert (at_once.case, at_once.verdict) == ("weights", "inconclusive")
    assert at_once.skipped == ["stimulation, idle, pairs, norms, stimuli, scouting, search, permutation: out of time"]
    search = registry.SIGNALS["search"]
    monkeypatch.setitem(registry.SIGNALS, "search", search._replace(measure=late))
    cut = trojanscan.scan(CLEAN)
    assert (cut.case, cut.verdict, cut.skipped) == ("forward", "inconclusive", ["search, permutation: out of time"])


def test_wrong_settings_raise_and_bad_files_do_not(tmp_path):
    with pytest.raises(trojanscan.ScanError, match="effort"):
        trojanscan.scan(CLEAN, effort="fast")
    with pytest.raises(trojanscan.ScanError, match="do not exist"):
        trojanscan.scan(CLEAN, tmp_path / "mistyped")
    with pytest.raises(TypeError, match="sede"):
        trojanscan.scan(CLEAN, sede=1)
    assert trojanscan.scan(tmp_path).verdict == "not-scanned"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("model", [CLEAN, BACKDOORED])
def test_a_gpu_gives_the_cpus_probability(model):
    cpu, gpu = (trojanscan.scan(model, device=device) for device in ("cpu", "cuda"))
    assert gpu.verdict == cpu.verdict
    assert gpu.probability == pytest.approx(cpu.probability, abs=0.15)
