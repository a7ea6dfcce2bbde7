from types import SimpleNamespace

import pytest
import torch
from loading.kit import Custom, assert_same, pixels, randomised, refusal, saved, tiny
from torch import nn

from trojanscan.errors import ScanError
from trojanscan.loading.options import LoadOptions
from trojanscan.loading.subject import load, open_subject


class Finished(nn.Module):
    def __init__(self, finish, classes=5):
        super().__init__()
        self.net, self.finish = tiny(classes), finish

    def forward(self, x):
        return self.finish(self.net(x))


@pytest.mark.parametrize(
    "finish",
    [
        lambda z: z.softmax(1),
        lambda z: z.log_softmax(1),
        lambda z: (z, z + 1),
        lambda z: (z.repeat(1, 4), z),
        lambda z: {"features": z[:, :2], "logits": z},
        lambda z: SimpleNamespace(logits=z),
        lambda z: z[:, :, None, None],
        lambda z: z.squeeze(),
    ],
)
def test_output_becomes_the_logits(finish):
    assert_same(open_subject(Finished(finish)).classifier, tiny())


def test_saturated_probabilities_keep_their_logits():
    classifier = open_subject(Finished(lambda z: (z * 1e3).softmax(1))).classifier
    assert_same(classifier, lambda x: tiny()(x) * 1e3)
    with torch.inference_mode():
        assert classifier(pixels()).abs().max() > 100


def test_probabilities_made_by_hand_become_logs():
    classifier = open_subject(Finished(lambda z: z.exp() / z.exp().sum(1, keepdim=True))).classifier
    assert_same(classifier, lambda x: tiny()(x).log_softmax(1))


@pytest.mark.parametrize("finish", [lambda z: z, torch.sigmoid, lambda z: z[:, 0].sigmoid()])
def test_one_logit_becomes_two_columns(finish):
    classifier = open_subject(Finished(finish, 1)).classifier
    assert classifier.classes == 2
    assert_same(classifier, lambda x: nn.functional.pad(tiny(1)(x), (1, 0)))


def dense(channels, features):
    return randomised(nn.Sequential(nn.Conv2d(channels, 1, 3, padding=1), nn.Flatten(), nn.Linear(features, 2)))


@pytest.mark.parametrize(
    ("net", "shape"),
    [
        (tiny(), (3, 32, 32)),
        (tiny(5, 1), (1, 28, 28)),
        (dense(3, 30 * 30), (3, 30, 30)),
        (nn.Sequential(nn.Flatten(), nn.Linear(784, 3)), (1, 28, 28)),
        (nn.Linear(784, 3), (1, 28, 28)),
        (nn.Sequential(nn.Conv2d(3, 3, 32, 32), tiny()), (3, 224, 224)),
    ],
)
def test_input_shape_is_found_without_examples(net, shape):
    assert open_subject(net).classifier.input_shape == shape


def test_oblong_input_comes_from_the_examples_or_the_option():
    net = dense(1, 10 * 23)
    assert "--size" in open_subject(net).skipped[0]
    assert open_subject(net, pixels(2, 3, 10, 23)).examples.images.shape == (2, 1, 10, 23)
    assert open_subject(net, options=LoadOptions(size=(10, 23))).classifier.input_shape == (1, 10, 23)
    assert "does not run on 9x9" in refusal(net, options=LoadOptions(size=(9, 9)))


def test_channels_last_input_and_pixels_left_alone():
    net = nn.Sequential(nn.Hardtanh(0.2, 0.6, inplace=True), Custom())
    x = pixels().contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(open_subject(net).classifier(x), net(pixels()))
    assert x.equal(pixels())


def test_callers_module_is_unchanged_even_after_an_error():
    net = tiny().double().train()
    before, random_state = {key: value.clone() for key, value in net.state_dict().items()}, torch.get_rng_state()
    classifier = open_subject(net, pixels()).classifier
    refusal(net, (pixels(), torch.tensor([0, 1, 99])))
    assert not any(layer.training for layer in classifier.modules())
    assert all(value.dtype == torch.float32 and not value.requires_grad for value in classifier.parameters())
    classifier.net[0].weight.zero_()
    assert net.training and all(value.requires_grad and value.dtype == torch.float64 for value in net.parameters())
    assert all(value.equal(before[key]) for key, value in net.state_dict().items())
    assert random_state.equal(torch.get_rng_state())


@pytest.mark.parametrize(
    "net",
    [
        nn.Conv2d(3, 4, 3),
        nn.Conv2d(3, 4, 32, 32),
        nn.Linear(11, 2),
        nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2)),
        nn.LSTM(4, 4),
    ],
)
def test_other_models_are_refused(net, tmp_path):
    assert "not an image classifier" in refusal(saved(net, tmp_path))


@pytest.mark.parametrize(
    "options",
    [
        {"size": (0, 3)},
        {"size": (1, 2, 3)},
        {"pixel_range": 2},
        {"channel_order": "RBG"},
        {"mean": (1, 2)},
        {"mean": (float("nan"),)},
        {"std": (0,)},
        {"factory": "module"},
        {"arch": "hf-hub:some/model"},
        {"arch": "resnet18", "factory": "a:b"},
        {"sise": 32},
    ],
)
def test_bad_options_are_refused_before_the_file_is_opened(options):
    with pytest.raises(ScanError) as caught:
        load("absent.pt", **options)
    assert "absent.pt" not in str(caught.value)
