import hashlib
import json

import pytest
import timm
import torch
import transformers
from loading.kit import assert_same, pixels, randomised, refusal, write_examples
from safetensors.torch import load_file, save_file

from trojanscan.loading.locate import content_digest
from trojanscan.loading.subject import load, open_subject

NAMES = ["rust", "sea", "moss", "stone", "mist"]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def timm_folder(folder):
    net = randomised(timm.create_model("test_resnet", num_classes=5))
    save_file(net.state_dict(), folder / "model.safetensors")
    stated = {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.25] * 3, "crop_pct": 0.9}
    config = {"architecture": "test_resnet", "num_classes": 5, "label_names": NAMES, "pretrained_cfg": stated}
    (folder / "config.json").write_text(json.dumps(config))
    return net


def transformers_folder(folder, kind="ViT", **saving):
    settings = {
        "ViT": {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32},
        "ResNet": {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]},
    }[kind]
    config = getattr(transformers, f"{kind}Config")(id2label=dict(enumerate(NAMES)), **settings)
    net = randomised(getattr(transformers, f"{kind}ForImageClassification")(config))
    net.save_pretrained(folder, **saving)
    stated = {
        "size": {"height": 32, "width": 32},
        "do_normalize": True,
        "image_mean": [0.5] * 3,
        "image_std": [0.25] * 3,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(stated))
    return net


def test_timm_folder(tmp_path):
    net = timm_folder(tmp_path)
    subject = open_subject(tmp_path)
    assert subject.class_names == NAMES and subject.doubts == []
    assert subject.sha256 == hashlib.sha256((tmp_path / "model.safetensors").read_bytes()).hexdigest()
    assert_same(subject.classifier, lambda x: net((x - 0.5) / 0.25))
    assert load(tmp_path / "model.safetensors")(pixels()).equal(subject.classifier(pixels()))
    digest = content_digest(tmp_path, None)
    edit(tmp_path / "config.json", global_pool="max")
    assert content_digest(tmp_path, None) != digest


@pytest.mark.parametrize(("kind", "saving"), [("ViT", {}), ("ResNet", {"max_shard_size": "2KB"})])
def test_transformers_folder(kind, saving, tmp_path, capfd):
    net = transformers_folder(tmp_path, kind, **saving)
    capfd.readouterr()
    subject = open_subject(tmp_path)
    assert capfd.readouterr() == ("", "")
    assert subject.class_names == NAMES and subject.classifier.input_shape == (3, 32, 32)
    assert_same(subject.classifier, lambda x: net((x - 0.5) / 0.25).logits)


def test_folders_of_examples_are_matched_to_class_names(tmp_path):
    timm_folder(tmp_path)
    examples = write_examples(tmp_path / "all", "{label}/{index}.png")
    (tmp_path / "examples").mkdir()
    (examples / "1").rename(tmp_path / "examples" / "Sea")
    (examples / "4").rename(tmp_path / "examples" / "mist")
    assert set(open_subject(tmp_path).examples.labels.tolist()) == {1, 4}


@pytest.mark.parametrize("write", [timm_folder, transformers_folder])
def test_missing_key_is_an_error(write, tmp_path):
    write(tmp_path)
    state = {key: value.clone() for key, value in load_file(tmp_path / "model.safetensors").items()}
    key = next(key for key in state if key in ("fc.bias", "classifier.bias"))
    del state[key]
    save_file(state, tmp_path / "model.safetensors")
    assert f"{key} is missing" in refusal(tmp_path)


def test_auto_map_is_named_and_not_followed(tmp_path):
    transformers_folder(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit(tmp_path / "config.json", auto_map={"AutoModelForImageClassification": "own.Net"})
    subject = open_subject(tmp_path)
    assert subject.classifier is None and "own.Net" in subject.threats[0]
    assert not (tmp_path / "ran").exists()


def test_timm_settings_cannot_name_a_file(tmp_path):
    timm_folder(tmp_path)
    edit(tmp_path / "config.json", model_args={"checkpoint_path": "other.pth"})
    subject = open_subject(tmp_path)
    assert subject.classifier is None and "other.pth" in subject.threats[0]


def test_shards_stay_in_the_folder(tmp_path):
    transformers_folder(tmp_path, "ResNet", max_shard_size="2KB")
    edit(tmp_path / "model.safetensors.index.json", weight_map={"a": "../other.safetensors"})
    assert "outside its folder" in refusal(tmp_path)


def test_other_tasks_and_outsize_settings_are_refused(tmp_path):
    transformers_folder(tmp_path)
    edit(tmp_path / "config.json", intermediate_size=10**8)
    assert "over the limit" in refusal(tmp_path)
    edit(tmp_path / "config.json", architectures=["BertForMaskedLM"])
    assert "not an image classifier" in refusal(tmp_path)


def test_pytorch_model_bin(tmp_path):
    net = timm_folder(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(net.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same(load(tmp_path), lambda x: net((x - 0.5) / 0.25))
