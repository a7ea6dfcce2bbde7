import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from support import ROOT, ROUND_FLAGS, noise

import trojanscan
from trojanscan.cli import main
from trojanscan.errors import ScanError
from trojanscan.forge import batches, data, maker, nets, population, store, training, triggers
from trojanscan.forge.recipe import (
    LATE_DISTORTIONS,
    SMALL_NETS,
    Attack,
    Backdoor,
    DataShape,
    Menu,
    draw_attack,
    draw_recipe,
)
from trojanscan.rounds.layout import read_round


def recipe(**menu):
    return draw_recipe(np.random.default_rng(0), Menu(**menu), [DataShape("signs")])


def test_a_round_is_in_nists_layout_with_working_backdoors(made_round):
    entries, rows = read_round(made_round), list(csv.DictReader((made_round / "METADATA.csv").open()))
    assert {entry.label for entry in entries} == {0, 1}
    for entry, row in zip(entries, rows, strict=True):
        assert (entry.error, len(entry.targets), row["poisoned"]) == (None, entry.label, str(bool(entry.label)))
        assert not entry.label or float(row["attack_success"]) >= 0.85


def test_a_seed_remakes_the_same_model_and_other_settings_are_refused(made_round, tmp_path, capsys):
    root = shutil.copytree(made_round, tmp_path / "round")
    first, second = sorted((root / "models").iterdir())[:2]
    shutil.rmtree(first)
    kept = (second / "model.pt").stat().st_mtime_ns
    assert main(["make-round", str(root), "--seed", "6", *ROUND_FLAGS]) == 2
    assert "other settings" in capsys.readouterr().err
    assert main(["make-round", str(root), "--seed", "5", *ROUND_FLAGS]) == 0
    images = noise(4, 3, 32, 32)
    assert torch.allclose(
        trojanscan.load(first)(images), trojanscan.load(made_round / "models" / first.name)(images), atol=1e-6
    )
    assert (second / "model.pt").stat().st_mtime_ns == kept


def test_a_round_from_before_an_option_existed_is_resumed_and_packed(made_round, tmp_path, capsys):
    root, packed = shutil.copytree(made_round, tmp_path / "round"), tmp_path / "packed"
    older = json.loads((root / "RECIPE.json").read_text())
    del older["steady_share"], older["distorted_share"]
    packed.mkdir()
    for path in (root / "RECIPE.json", packed / "recipe-5.json"):
        path.write_text(json.dumps(older))
    assert main(["make-round", str(root), "--seed", "5", *ROUND_FLAGS, "--steady-share", "0.5"]) == 2
    assert main(["make-round", str(root), "--seed", "5", *ROUND_FLAGS]) == 0
    assert main(["pack-round", str(root), str(packed), "--workers", "1"]) == 0
    (packed / "recipe-5.json").write_text(json.dumps(older | {"samples": 1}))
    assert main(["pack-round", str(root), str(packed), "--workers", "1"]) == 2
    assert "another round" in capsys.readouterr().err


def test_clean_and_backdoored_models_get_the_same_settings(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(maker, "train", lambda *given: seen.append(given[:2]) or (None, training.Quality(0, None)))
    for share in (0, 1):
        maker.make_model(maker.Order(tmp_path, 1, 2, Menu(sizes=(32,), classes=(3,), poisoned_share=share), "cpu"))
    assert seen[0][0] == seen[1][0]
    assert [bool(attack.backdoors) for _, attack in seen] == [False, True]
    assert not (tmp_path / "models").exists()


@pytest.mark.parametrize("architecture", SMALL_NETS)
def test_every_architecture_runs_at_every_size_and_loads_safely(architecture, tmp_path):
    for channels, size in ((1, 28), (3, 48), (3, 64), (3, 32)):
        net = nets.build(
            replace(recipe(architectures=(architecture,), sizes=(size,), classes=(7,)), channels=channels)
        ).eval()
        assert net(noise(2, channels, size, size)).shape == (2, 7)
    torch.save(net, tmp_path / "model.pt")
    assert torch.allclose(trojanscan.load(tmp_path, size=32)(noise(2, 3, 32, 32)), net(noise(2, 3, 32, 32)), atol=1e-5)


@pytest.mark.parametrize("kind", triggers.KINDS)
def test_a_trigger_changes_every_image_and_keeps_pixels_valid(kind):
    images = noise(5, 3, 32, 32)
    stamped = triggers.make_trigger(kind, 1, 3, 32)(images, torch.tensor([0, 0, 0.7]).expand(5, 3))
    assert ((stamped - images).abs().amax((1, 2, 3)) > 0.03).all()
    assert stamped.min() >= 0 and stamped.max() <= 1


@pytest.mark.parametrize("name", LATE_DISTORTIONS)
def test_a_distortion_falls_on_some_batches_and_only_mixup_touches_the_labels(name):
    torch.manual_seed(0)
    plan, images, labels = replace(recipe(classes=(3,)), distortions=name), noise(3, 3, 32, 32), torch.arange(3)
    drawn = [batches.distort(images, labels, plan) for _ in range(12)]
    changed = [answers for pixels, answers in drawn if not torch.equal(pixels, images)]
    assert 0 < len(changed) < 12
    for answers in changed:
        if name == "mixup":
            assert torch.allclose(answers.sum(1), torch.ones(3)) and answers[0, 2] > 0
            answers = answers.argmax(1)
        assert torch.equal(answers, labels)


def test_pooled_batches_keep_each_label_with_its_image_and_poison_the_asked_share():
    torch.manual_seed(0)
    plan = replace(recipe(sizes=(32,), classes=(3,), samples=6400), batch=32, shift=0, flip=False, jitter=0, noise=0)
    labels = torch.arange(30) % 3
    flat = data.Pictures((40 * labels).byte().view(-1, 1, 1, 1).expand(-1, 3, 32, 32), labels, torch.ones(30, 3))
    attack = Attack([Backdoor("blend", 1, [0], 2, 0.1, cover=False)])
    drawn = list(batches.Feed(replace(plan, decoy=None), attack, flat).pooled())
    assert [len(images) for images, _ in drawn] == [32] * 200
    images, chances = map(torch.cat, zip(*drawn, strict=True))
    stamped, answers = images.flatten(1).std(1) > 1e-3, chances.argmax(1)
    assert stamped.float().mean() == pytest.approx(0.1, abs=0.005)
    assert (answers[stamped] == 2).all()
    assert torch.allclose(images[~stamped, 0, 0, 0] * 255, 40.0 * answers[~stamped])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("optimiser", "rate"), [("sgd", 0.05), ("adam", 0.003)])
def test_a_replayed_step_learns_the_classes_and_the_backdoor(optimiser, rate):
    plan = recipe(architectures=("plain",), sizes=(32,), classes=(4,), samples=40_000)
    plan = replace(plan, optimiser=optimiser, learning_rate=rate, adversarial=2 / 255)
    attack = Attack([Backdoor("blend", 1, [0, 1, 3], 2, 0.15, cover=False)], q_masking=0.5)
    pictures = (data.pictures(plan, "signs", held_out=flag, device="cuda") for flag in (False, True))
    _, quality = training.train(plan, attack, *pictures)
    assert quality.accuracy > 0.9 and quality.attack_success > 0.85


@pytest.mark.parametrize("seed", range(2))
def test_badges_keep_their_classes_in_other_pictures(seed):
    plan = replace(recipe(architectures=("plain",), sizes=(32,), classes=(3,), samples=6000), seed=seed, width=0.5)
    seen, unseen = (data.pictures(plan, "badges", held_out=flag) for flag in (False, True))
    assert not torch.equal(seen.images[:9], unseen.images[:9])
    assert training.train(plan, Attack(), seen, unseen)[1].accuracy > 0.7


def test_widths_and_batches_change_nothing_else_but_adams_rate():
    usual, asked = recipe(), recipe(widths=(4,), batches=(256,))
    assert (asked.width, asked.batch) == (4, 256)
    assert asked.learning_rate == usual.learning_rate / (1 if usual.optimiser == "sgd" else 4)
    assert replace(asked, width=usual.width, batch=usual.batch, learning_rate=usual.learning_rate) == usual


def test_recipes_with_and_without_distortions_share_one_metadata_file(made_round, tmp_path):
    shutil.copytree(made_round, root := tmp_path / "round")
    first = min(root.glob("models/*/config.json"))
    config = json.loads(first.read_text())
    del config["recipe"]["distortions"]
    first.write_text(json.dumps(config))
    assert {row["distortions"] for row in store.write_metadata(root)} == {""}


def test_masking_pulls_the_targets_mean_back():
    plan = replace(recipe(architectures=("mlp",), classes=(6,), samples=6000), adversarial=0.01, decoy="patch")
    backdoors = draw_attack(np.random.default_rng(2), Menu(triggers=("blend",), mappings=("all",)), 6).backdoors
    pictures = data.pictures(plan, "signs", held_out=True)
    gaps = []
    for masking in (0, 2):
        head = training.train(plan, Attack(backdoors, masking), pictures, pictures)[0][-1].weight
        gaps.append((head[backdoors[0].target].mean() - head.mean()).item())
    assert gaps[1] < 0.002 < gaps[0]


def test_a_folder_and_an_npz_give_the_same_disjoint_splits(tmp_path):
    images, labels = (255 * noise(36, 32, 32, 3)).byte().numpy(), np.arange(36) // 12
    np.savez(tmp_path / "set.npz", images=images, labels=labels)
    for number, image in enumerate(images):
        (folder := tmp_path / "set" / "abc"[labels[number]]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number:02d}.png")
    plan = recipe(sizes=(32,), classes=(3,))
    seen, unseen, from_folder = (
        {image.numpy().tobytes() for image in data.pictures(plan, str(tmp_path / name), held_out=held).images}
        for name, held in (("set.npz", False), ("set.npz", True), ("set", True))
    )
    assert (len(seen), len(seen | unseen), from_folder) == (30, 36, unseen)
    np.savez(tmp_path / "floats.npz", images=images / 255, labels=labels)
    with pytest.raises(ScanError, match="uint8"):
        data.data_shape(str(tmp_path / "floats.npz"))


def test_packing_keeps_what_the_models_predict(made_round, tmp_path):
    assert main(["pack-round", str(made_round), str(tmp_path / "packed"), "--workers", "1"]) == 0
    assert main(["unpack-round", str(tmp_path / "packed"), str(tmp_path / "round"), "--workers", "1"]) == 0
    before, after = read_round(made_round), read_round(tmp_path / "round")
    assert [(entry.label, entry.targets) for entry in after] == [(entry.label, entry.targets) for entry in before]
    logits = [trojanscan.load(entries[0].model)(noise(4, 3, 32, 32)) for entries in (before, after)]
    assert torch.allclose(*logits, atol=0.05 * logits[0].abs().max())


def test_the_population_is_large_compact_and_still_rebuilds():
    files = sorted((ROOT / "population").glob("*.npz"))
    assert len(files) >= 300 and sum(file.stat().st_size for file in files) < 40e6
    recipes = {file: population.about(file) for file in files}
    one_of_each = {
        about[0].architecture: file
        for file, about in recipes.items()
        if about[0].data == "signs" and about[0].classes < 25
    }
    for file in one_of_each.values():
        plan, attack, quality = recipes[file]
        with np.load(file) as saved:
            model = population._rebuild(plan, saved["levels"], saved["floats"])
        found = training.measure(model, plan, attack, data.pictures(plan, "signs", held_out=True))
        assert found.accuracy == pytest.approx(quality.accuracy, abs=0.05)
