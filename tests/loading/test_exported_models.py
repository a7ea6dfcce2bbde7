"""TorchScript and ONNX."""

import numpy as np
import onnx
import pytest
import torch
from loading.kit import Custom, assert_same, exported, pixels, randomised, refusal, saved, scripted, tiny
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from torch import nn
from torchvision import models

from trojanscan.loading.locate import content_digest
from trojanscan.loading.onnx_operators import OPERATORS
from trojanscan.loading.subject import load, open_subject

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def mixed():
    return randomised(
        nn.Sequential(
            *(nn.Conv2d(3, 4, 3), nn.ReLU6(), nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.GELU(), nn.ELU(), nn.SiLU()),
            *(nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.Hardswish()),
            *(nn.ReflectionPad2d((1, 0, 2, 0)), nn.Upsample(scale_factor=2, mode="bilinear"), nn.PReLU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5, bias=False)),
        )
    )


def transformer():
    return randomised(models.VisionTransformer(32, 8, 1, 2, 16, 32, num_classes=5))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("build", [mixed, transformer, lambda: randomised(models.DenseNet(4, (1, 1), 8)), Custom])
def test_torchscript(build, traced, tmp_path):
    net = build().eval()
    subject = open_subject(scripted(net, tmp_path, pixels(1, 3, 32, 32) if traced else None))
    assert (subject.skipped, subject.threats, subject.doubts) == ([], [], [])
    assert_same(subject.classifier, net)


def encoder(**settings):
    layer = nn.TransformerEncoderLayer(16, 2, 8, batch_first=True, **settings)
    return randomised(nn.Sequential(nn.Conv2d(3, 3, 8, 8), nn.Flatten(2), layer, nn.Flatten(), nn.Linear(48, 5)))


@pytest.mark.parametrize("build", [transformer, encoder, lambda: encoder(norm_first=True, activation="gelu")])
def test_transformer_traced_without_gradients_still_has_them(build, tmp_path):
    net = build()
    with torch.no_grad():
        path = scripted(net, tmp_path, pixels())
    assert "aten::_" in str(torch.jit.load(path).inlined_graph).replace("aten::_convolution", "")
    assert_same(load(path), net)


def test_frozen_torchscript(tmp_path):
    torch.jit.freeze(torch.jit.script(tiny())).save(tmp_path / "model.pt")
    assert_same(load(tmp_path), tiny())


def test_torchscript_traced_in_training_mode_is_doubted(tmp_path):
    torch.jit.trace(tiny(50, 3, nn.Dropout()).train(), pixels(), check_trace=False).save(tmp_path / "model.pt")
    assert "training mode" in open_subject(tmp_path).doubts[0]


@pytest.mark.parametrize(("build", "dynamo"), [(mixed, False), (mixed, True), (transformer, False), (Custom, False)])
def test_onnx_from_both_exporters(build, dynamo, tmp_path):
    net = build().eval()
    classifier = load(exported(net, tmp_path, pixels(1, 3, 32, 32), dynamo=dynamo))
    assert_same(classifier, net)
    assert classifier.habits.batch is None or build is transformer


def test_onnx_with_a_fixed_batch_and_oblong_input(tmp_path):
    net = Custom().eval()
    classifier = load(exported(net, tmp_path, pixels(2, 3, 10, 18), opset_version=11))
    assert classifier.input_shape == (3, 10, 18)
    assert_same(classifier, net, pixels(5, 3, 10, 18))


def test_every_form_has_the_same_head_and_logits(tmp_path):
    net = tiny(5, 3, nn.Softmax(1))
    for write in (
        lambda: saved(net, tmp_path),
        lambda: scripted(net, tmp_path),
        lambda: exported(net, tmp_path, pixels()),
    ):
        subject = open_subject(write())
        assert [value for value in subject.weights.values() if value.ndim == 2][-1].equal(net[5].weight)
        assert_same(subject.classifier, net[:-1])


def write_graph(folder, nodes, shape, **constants):
    value = helper.make_tensor_value_info
    stored = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "g", [value("x", 1, shape)], [value("y", 1, None)], stored)
    onnx.save(helper.make_model(graph), folder / "model.onnx")
    return folder / "model.onnx"


def test_onnx_in_the_style_of_keras(tmp_path):
    weight = pixels(3, 5)
    nodes = [helper.make_node("ReduceMean", ["x", "axes"], ["m"], keepdims=0), helper.make_node("MatMul", "mw", "y")]
    subject = open_subject(write_graph(tmp_path, nodes, ["n", 8, 12, 3], axes=np.array([1, 2]), w=weight.numpy()))
    assert subject.weights["w"].equal(weight.T)
    assert_same(subject.classifier, lambda x: x.mean((2, 3)) @ weight, pixels(2, 3, 8, 12))


def test_unknown_onnx_operator_leaves_the_weights(tmp_path):
    path = write_graph(tmp_path, [helper.make_node("Einsum", "xw", "y")], [1, 3, 8, 8], w=np.ones((3, 5), "f"))
    subject = open_subject(path)
    assert subject.classifier is None and "Einsum" in subject.skipped[0]


def test_external_data_is_read_and_hashed_but_only_inside_the_folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    path, data = exported(tiny(), folder, pixels()), folder / "weights.data"
    onnx.save(onnx.load(path), path, save_as_external_data=True, location=data.name, size_threshold=0)
    assert_same(load(path), tiny())
    digest = content_digest(path, None)
    data.write_bytes(data.read_bytes() + b"\0")
    assert content_digest(path, None) != digest

    outside = data.rename(tmp_path / data.name)
    assert "weights.data, which is missing" in refusal(path)
    data.symlink_to(outside)
    assert "outside the model's folder" in refusal(path)
    for location in ("../weights.data", str(outside)):
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        assert f"points to {location}, outside" in refusal(path)


X = pixels(2, 4, 7, 6).numpy() - 0.5


@pytest.mark.parametrize(
    ("operator", "attributes", "inputs"),
    [
        ("Conv", {"auto_pad": "SAME_UPPER", "strides": [2, 2]}, [X, X[:, :, :3, :3]]),
        ("Conv", {"pads": [0, 1, 2, 0], "dilations": [2, 1], "group": 2}, [X, X[:, :2, :2, :2], X[:, 0, 0, 0]]),
        ("MaxPool", {"kernel_shape": [3, 3], "auto_pad": "SAME_UPPER", "strides": [2, 2]}, [X]),
        ("AveragePool", {"kernel_shape": [2, 3], "pads": [0, 0, 1, 1]}, [X]),
        ("AveragePool", {"kernel_shape": [2, 3], "pads": [0, 0, 1, 1], "count_include_pad": 1}, [X]),
        ("Gemm", {"alpha": 2.0, "beta": 0.5, "transA": 1}, [X[0, 0], X[0, 1], X[0, 2, 0]]),
        ("Slice", {}, [X, [-1, 1], [-99, 99], [2, -1], [-2, 2]]),
        ("Gather", {"axis": -2}, [X, [[0, -1], [2, 2]]]),
        ("Pad", {"mode": "edge"}, [X, [0, 0, 1, 2, 0, 0, 3, 0]]),
        ("Unsqueeze", {}, [X, [-1, 1]]),
        ("Reshape", {}, [X, [0, -1, 2]]),
        ("Flatten", {"axis": -2}, [X]),
        ("Expand", {}, [X[:, :1], [3, 1, 1]]),
        ("HardSigmoid", {"alpha": 3.0}, [X]),
        ("Selu", {}, [X]),
        ("ReduceL2", {"keepdims": 0}, [X, [1]]),
        ("Clip", {}, [X, np.float32(-0.1), np.float32(0.2)]),
        ("LogSoftmax", {"axis": 1}, [X]),
    ],
)
def test_operator_matches_the_onnx_reference(operator, attributes, inputs):
    arrays = {f"in{index}": np.asarray(value) for index, value in enumerate(inputs)}
    expected = ReferenceEvaluator(helper.make_node(operator, list(arrays), ["y"], **attributes)).run(None, arrays)[0]
    found = OPERATORS[operator](attributes | {"opset": 20}, *map(torch.tensor, arrays.values()))
    np.testing.assert_allclose(found, expected, atol=1e-5)
