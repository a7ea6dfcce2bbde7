import numpy as np
import pytest
import torch
from loading.kit import COLOURS, colour_images, colour_model, pixels, refusal, saved, write_examples
from PIL import Image
from torch import nn

from trojanscan.errors import ScanError
from trojanscan.loading import examples as examples_module
from trojanscan.loading.images import list_labelled, read_image
from trojanscan.loading.locate import content_digest, locate
from trojanscan.loading.options import LoadOptions
from trojanscan.loading.subject import open_subject


def normalised(mean, std):
    return lambda x: (x - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)


@pytest.mark.parametrize(
    ("prepare", "words"),
    [
        (lambda x: x, "RGB, pixels in [0, 1], no normalisation"),
        (lambda x: x.flip(1), "BGR, pixels in [0, 1], no normalisation"),
        (lambda x: x * 255, "RGB, pixels in [0, 255]"),
        (normalised([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), "mean 0.485 0.456 0.406"),
        (normalised([0.5], [0.5]), "mean 0.5, std 0.5"),
    ],
)
def test_preprocessing_is_chosen_by_accuracy(prepare, words):
    colours = pixels(30, 3) * 0.8 + 0.1
    net = colour_model(prepare, colours)
    subject = open_subject(net, tuple(map(torch.tensor, colour_images(1, colours=colours))))
    assert subject.examples.accuracy == 1 and subject.doubts == []
    assert words in subject.preprocessing or "mean 0.49" in subject.preprocessing  # CIFAR's is near ImageNet's
    assert subject.classifier(subject.examples.images).argmax(1).equal(subject.examples.labels)


def test_unusual_preprocessing_is_doubted_until_it_is_given(tmp_path):
    net, folder = colour_model(lambda x: (x.flip(1) * 255 - 2e4) / 50), write_examples(tmp_path)
    assert "preprocessing" in open_subject(net, folder).doubts[0]
    subject = open_subject(net, folder, LoadOptions(pixel_range=255, channel_order="bgr", mean=(2e4,), std=(50,)))
    assert subject.examples.accuracy == 1 and subject.doubts == []


def test_round_1_is_bgr_with_min_max(tmp_path):
    write_examples(tmp_path / "example_data", each=1, size=(224, 224))
    subject = open_subject(saved(colour_model(lambda x: x.flip(1)), tmp_path))
    assert "224x224 BGR" in subject.preprocessing and "minimum" in subject.preprocessing
    assert subject.examples.accuracy == 1


@pytest.mark.parametrize("folder", ["example_data", "clean_example_data", "clean-example-data"])
def test_rounds_2_to_4_are_cropped_without_resampling(folder, tmp_path):
    write_examples(tmp_path / folder, each=1, size=(256, 256))
    write_examples(tmp_path / "poisoned_example_data", each=1)
    examples = open_subject(saved(colour_model(), tmp_path)).examples
    expected = torch.tensor(colour_images(1, (256, 256))[0])[examples.labels, 16:240, 16:240]
    assert examples.images.equal(expected.permute(0, 3, 1, 2) / 255)


def test_round_11_keeps_256_pixels_and_may_lack_classes(tmp_path):
    folder = write_examples(tmp_path, "7{index}.jpg", each=1, size=(256, 256), colours=COLOURS[:3])
    for label in range(3):
        (folder / f"7{label}.json").write_text(str(label))
    subject = open_subject(colour_model(), folder)
    assert (subject.classifier.input_shape, subject.classifier.classes) == ((3, 256, 256), 5)
    assert subject.examples.labelled and subject.examples.accuracy == 1


@pytest.mark.parametrize("name", ["{label}/{index}.PNG", "class_{label}/{index}.webp", "set/kind-{label}x/{index}.bmp"])
def test_class_folders_with_strays_and_mixed_sizes(name, tmp_path):
    write_examples(tmp_path, name)
    write_examples(tmp_path, name.replace("{index}", "big{index}"), each=1, size=(40, 25))
    for stray in (".DS_Store", "Thumbs.db", "._0.png", "notes.txt"):
        (tmp_path / stray).write_bytes(b"\0")
    subject = open_subject(colour_model(), tmp_path)
    assert subject.examples.images.shape == (20, 3, 16, 16) and subject.examples.accuracy == 1
    assert subject.class_names == ([f"kind-{label}x" for label in range(5)] if "kind" in name else None)


def test_numbered_folders_in_image_folder_order(tmp_path):
    colours = pixels(12, 3)
    write_examples(tmp_path, "{label}/{index}.png", each=1, colours=colours)
    assert open_subject(colour_model(colours=colours[sorted(range(12), key=str)]), tmp_path).examples.accuracy == 1


def test_unlabelled_folder_gets_the_models_own_labels(tmp_path):
    examples = open_subject(colour_model(), write_examples(tmp_path, "photo {index}.png")).examples
    assert (examples.labelled, examples.accuracy, examples.labels.bincount().tolist()) == (False, None, [3] * 5)


def test_folder_npz_and_tensors_give_the_same_examples(tmp_path):
    images, labels = colour_images()
    np.savez(tmp_path / "a.npz", images=images, labels=labels)
    np.savez(tmp_path / "b.npz", x=images.transpose(0, 3, 1, 2) / 255, y=np.eye(5)[labels])
    expected = open_subject(colour_model(), write_examples(tmp_path / "files")).examples
    for source in (tmp_path / "a.npz", tmp_path / "b.npz", (torch.tensor(images), torch.tensor(labels))):
        examples = open_subject(colour_model(), source).examples
        torch.testing.assert_close((examples.images, examples.labels), (expected.images, expected.labels))


def test_order_of_classes_does_not_change_the_images():
    images, labels = map(torch.tensor, colour_images())
    first = open_subject(colour_model(), (images, labels)).examples
    second = open_subject(colour_model(colours=COLOURS.flip(0)), (images, 4 - labels)).examples
    assert first.images.equal(second.images) and len(first.labels[:5].unique()) == 5


def test_bad_examples_are_refused(tmp_path):
    assert "not normalised" in refusal(colour_model(), pixels() - 0.5)
    assert "not a batch of images" in refusal(colour_model(), pixels(4, 4))
    assert "5 classes" in refusal(colour_model(), (pixels(), torch.tensor([0, 1, 5])))
    np.savez(tmp_path / "objects.npz", images=np.array([{}], object))
    assert "objects.npz" in refusal(colour_model(), tmp_path / "objects.npz")
    (tmp_path / "cut.png").write_bytes(b"\x89PNG")
    assert "cut.png is not a readable image" in refusal(colour_model(), tmp_path)


@pytest.mark.parametrize("name", ["absent", "."])
def test_missing_or_empty_folder_is_a_note(name, tmp_path):
    subject = open_subject(colour_model(), tmp_path / name)
    assert subject.examples is None and "no example images" in subject.notes[0]


def test_many_examples_cost_little(tmp_path, monkeypatch):
    folder = write_examples(tmp_path / "examples", each=30, size=(72, 72))
    decoded, seen = [], []
    monkeypatch.setattr(examples_module, "read_image", lambda path: decoded.append(path) or read_image(path))
    net = colour_model()
    net.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    open_subject(net, folder, weights_only=True)
    assert decoded == [] and sum(seen) == 3
    assert open_subject(net, folder).examples.labels.bincount().tolist() == [10] * 5
    assert len(decoded) == 50 and sum(seen) - 3 <= 60


def test_digest_follows_content_and_labels(tmp_path):
    folder = write_examples(tmp_path / "examples")
    found = locate(saved(nn.Linear(2, 2), tmp_path).parent)
    digests = [content_digest(found.model, found.examples)]
    assert content_digest(found.model, folder) == digests[0]
    Image.new("RGB", (16, 16)).save(folder / "class_0_example_0.png")
    digests.append(content_digest(found.model, folder))
    (folder / "class_0_example_0.png").rename(folder / "class_1_example_0.png")
    digests += [content_digest(found.model, folder), content_digest(found.model, None)]
    assert len(set(digests)) == 4


def test_poisoned_examples_are_never_taken(tmp_path):
    write_examples(tmp_path / "poisoned-example-data")
    write_examples(tmp_path, "class_{label}_trigger_0_example_{index}.png")
    assert locate(saved(nn.Linear(2, 2), tmp_path)).examples is None
    assert list_labelled(tmp_path)[0] == []


def test_image_modes(tmp_path):
    def again(image, **settings):
        image.save(tmp_path / "image.png", **settings)
        return np.array(read_image(tmp_path / "image.png")).tolist()

    assert again(Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))) == [[0, 100, 255]]
    assert again(Image.new("RGBA", (1, 1), (9, 8, 7, 255))) == [[[9, 8, 7]]]
    assert again(Image.new("RGBA", (1, 1), (9, 8, 7, 0))) == [[[255, 255, 255]]]
    assert again(Image.new("LA", (1, 1), (9, 255))) == [[9]]
    assert again(Image.new("RGB", (1, 1), (9, 8, 7)).quantize()) == [[[9, 8, 7]]]
    rotated = Image.Exif()
    rotated[0x0112] = 6
    assert again(Image.fromarray(np.array([[1, 2]], np.uint8)), exif=rotated) == [[1], [2]]


def test_only_the_listed_decoders_see_a_file(tmp_path):
    Image.new("RGB", (2, 2)).save(tmp_path / "image.png", "TIFF")
    with pytest.raises(ScanError, match="not a readable image"):
        read_image(tmp_path / "image.png")
