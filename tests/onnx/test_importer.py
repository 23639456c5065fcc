"""Opsets, functions, the hand-over to onnx.reference, and the errors for malformed models."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper

import opdock
import opdock.onnx.backend
from opdock.ir.graph import OPERATORS

from .nets import F32, Net, assert_same, code, draw, ints

IMAGE = draw(2, 4, 5, 6)
OLD_SPELLINGS = [
    (7, "Upsample", [IMAGE], {"scales": [1.0, 1.0, 2.0, 1.5]}),
    (9, "Upsample", [IMAGE, F32([1, 1, 2, 3])], {"mode": "linear"}),
    (10, "Resize", [IMAGE, F32([1, 1, 0.6, 2.5])], {}),
    (10, "Resize", [IMAGE, F32([1, 1, 0.6, 2.5])], {"mode": "linear"}),
    (11, "Resize", [IMAGE, F32([]), F32([]), ints(2, 4, 3, 9)], {}),
    (7, "Clip", [IMAGE], {"min": -0.5}),
    (10, "Clip", [IMAGE], {"max": 0.25}),
    (9, "Slice", [IMAGE], {"starts": [1, -3], "ends": [4, 99], "axes": [1, 3]}),
    (9, "Slice", [IMAGE], {"starts": [1], "ends": [2]}),
    (10, "Pad", [IMAGE], {"pads": [0, 0, 1, 2, 0, 0, 0, 1], "value": 1.5}),
    (10, "Pad", [IMAGE], {"pads": [0, 0, 1, 2, 0, 0, 0, 1], "mode": "reflect"}),
    (9, "TopK", [IMAGE], {"k": 2, "axis": 1, "outputs": 2}),
    (11, "Split", [IMAGE], {"split": [1, 4], "axis": 2, "outputs": 2}),
    (13, "Split", [IMAGE], {"axis": -1, "outputs": 3}),
    (11, "Squeeze", [IMAGE[:1, :1]], {"axes": [1]}),
    (12, "Unsqueeze", [IMAGE], {"axes": [-1, 0]}),
    (12, "ReduceSum", [IMAGE], {"axes": [1, -1]}),
    (17, "ReduceL2", [IMAGE], {"axes": [2], "keepdims": 0}),
    (7, "ReduceMax", [IMAGE], {}),
    (11, "Hardmax", [IMAGE], {"axis": 2}),
    (10, "Dropout", [IMAGE], {"ratio": 0.3}),
    (9, "Scatter", [draw(3, 2), ints([2, 0]), draw(1, 2)], {}),
    (7, "BatchNormalization", [IMAGE, *np.abs(draw(4, 4))], {"spatial": 1}),
    (7, "BatchNormalization", [IMAGE, *np.abs(draw(4, 4, 5, 6))], {"spatial": 0}),
    (16, "GridSample", [IMAGE, draw(2, 3, 3, 2) / 2], {"mode": "bicubic"}),
    (16, "GridSample", [IMAGE, draw(2, 3, 3, 2) / 2], {}),
    (10, "RoiAlign", [IMAGE, F32([[0, 1, 4, 3]]), ints(1)], {"output_height": 2, "output_width": 2}),
    (17, "DFT", [draw(2, 4, 3, 1)], {}),
    (18, "GroupNormalization", [IMAGE, *draw(2, 2)], {"num_groups": 2}),
    (12, "LayerNormalization", [IMAGE, *draw(2, 6)], {}),
    (14, "SimplifiedLayerNormalization", [IMAGE, draw(6)], {"epsilon": 0.1}),
]


@pytest.mark.parametrize(
    ("opset", "op", "inputs", "attributes"), OLD_SPELLINGS, ids=[f"{c[1]}-{c[0]}" for c in OLD_SPELLINGS]
)
def test_old_opsets(opset, op, inputs, attributes):
    net = Net(opset)
    outputs = net.node(op, net.input(inputs[0]), *inputs[1:], **attributes)
    if op == "GroupNormalization":  # ONNX Runtime refuses what ONNX has deprecated
        groups = IMAGE.reshape(2, 2, -1)
        y = (groups - groups.mean(-1, keepdims=True)) / groups.std(-1, keepdims=True)
        net.gives({outputs: (y * inputs[1][:, None] + inputs[2][:, None]).reshape(IMAGE.shape)})
    else:
        net.matches_onnxruntime(*([outputs] if isinstance(outputs, str) else outputs))


def test_the_old_dropout_mask_has_the_type_of_the_input():
    net = Net(7)
    net.gives(dict(zip(net.Dropout(net.input(IMAGE), outputs=2), [IMAGE, np.ones_like(IMAGE)], strict=True)))


def function(name, inputs, outputs, nodes, opset=21, **options):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs, outputs, nodes, opsets, **options)


def referring(node, name, argument, kind=onnx.AttributeProto.FLOAT):
    node.attribute.add(name=name, ref_attr_name=argument, type=kind)
    return node


def test_functions_pass_on_attributes_defaults_and_omitted_inputs():
    leaky = referring(helper.make_node("LeakyRelu", ["x"], ["t"]), "alpha", "slope")
    nodes = [leaky, helper.make_node("Clip", ["t", "low"], ["y"])]
    inner = function("Inner", ["x", "low"], ["y"], nodes, attribute_protos=[helper.make_attribute("slope", 0.5)])
    call = referring(helper.make_node("Inner", ["t"], ["x"], domain="local"), "slope", "gain")
    outer = function("Outer", ["t"], ["x"], [call], attributes=["gain"])
    net = Net()
    x = net.input(F32([-4, 2]), name="t")
    outputs = [net.node("local.Outer", x, gain=2.0), net.node("local.Outer", x), net.node("local.Inner", x, F32(-1))]
    results = opdock.load(net.model(*outputs, functions=[inner, outer])).run(net.feeds)
    assert_same(list(results.values()), list(F32([[-8, 2], [-2, 2], [-1, 2]])))


def test_a_function_takes_a_graph_that_reads_the_callers_values():
    choice = helper.make_node("If", ["c"], ["y"])
    for name in "then_branch", "else_branch":
        referring(choice, name, "graph", onnx.AttributeProto.GRAPH)
    net, branch = Net(), Net()
    y = net.node("local.Either", net.input(True), graph=branch.graph(branch.Neg(net.input(F32([3])))))
    model = net.model(y, functions=[function("Either", ["c"], ["y"], [choice], attributes=["graph"])])
    assert opdock.load(model).run(net.feeds)[y].tolist() == [-3]


def test_a_function_has_its_own_opset():
    net, x = Net(), draw(2, 3, 4)
    old = function("Old", ["x"], ["y"], [helper.make_node("Softmax", ["x"], ["y"])], opset=11)
    (y,) = opdock.load(net.model(net.node("local.Old", net.input(x)), functions=[old])).run(net.feeds).values()
    assert_same(y, np.exp(x) / np.exp(x).sum((1, 2), keepdims=True))


@pytest.mark.parametrize(("op", "others"), [("HardSwish", []), ("CastLike", [np.float16(0)])])
def test_onnx_function_bodies_stand_in_for_missing_definitions(op, others, monkeypatch):
    monkeypatch.delitem(OPERATORS, op)
    net = Net()
    y = net.node(op, net.Reshape(net.Neg(net.input(draw(6))), ints(2, 3)), *others)
    model = opdock.load(net.model(y), onnx_reference=False)
    assert op not in {node.op for node in model.source.nodes}
    net.matches_onnxruntime(y)


def labelled():
    net = Net()
    words = net.Reshape(
        net.StringConcat(net.input(np.array(["a", "b"], object), name="words"), np.array("x")), ints(2, 1)
    )
    numbers = net.node("ai.onnx.ml.LabelEncoder", words, keys_strings=["bx"], values_int64s=[7], default_int64=1)
    model = net.model(words, net.Neg(numbers))
    model.opset_import[1].version = 2
    return model


def test_rare_operators_go_to_the_reference_and_are_labelled():
    model = opdock.load(labelled())
    words, numbers = model.run({"words": ["a", "b"]}).values()
    assert (words.tolist(), numbers.tolist()) == ([["ax"], ["bx"]], [[-1], [-7]])
    assert "onnx.reference" in str(model.explain())


def test_stored_strings_come_back_as_they_are():
    net, words = Net(), np.array(["1", "é", ""], object)
    assert_same(net.run(net.Identity(words), net.constant(words[:0])), [words, words[:0]])


def test_the_reference_can_be_switched_off(monkeypatch):
    with pytest.raises(opdock.UnsupportedError, match=r"StringConcat.*onnx.reference is off"):
        opdock.load(labelled(), onnx_reference=False)
    monkeypatch.setenv("OPDOCK_ONNX_REFERENCE", "0")
    assert not opdock.onnx.backend.is_compatible(labelled())


def test_nodes_need_not_be_in_order():
    net, branch = Net(), Net()
    graph = branch.graph(branch.Neg(net.Exp(net.Relu(net.input(F32([-1, 1]))))))
    y = net.If(net.input(True), then_branch=graph, else_branch=graph)
    net.nodes.reverse()
    net.gives({y: -np.exp([0.0, 1])})


def test_names_are_only_text(tmp_path):
    net, names = Net(), ['"); import os #\n', "../../a\\b", "%1 = {x} */", "x#2", "名前"]
    x = net.input(draw(3, 2), [names[2], 2], names[0])
    for before, after in itertools.pairwise(names):
        net.nodes.append(helper.make_node("Neg", [before], [after], name=x))
    net.gives({names[-1]: draw(3, 2), names[1]: -draw(3, 2)})


def test_quantised_inputs_and_outputs_say_so():
    net = Net()
    x = net.DequantizeLinear(net.input(np.zeros((1, 2), np.uint8)), F32(0.5), np.uint8(3))
    model = opdock.load(net.model(x, net.QuantizeLinear(x, F32([0.25, 2]), np.int8([-1, 4]))))
    assert model.inputs[0].quantization == opdock.Quantization(0.5, 3)
    assert [spec.quantization for spec in model.outputs] == [None, opdock.Quantization((0.25, 2), (-1, 4), axis=1)]


def test_the_backend_runs_a_bare_node():
    outputs = opdock.onnx.backend.run_node(helper.make_node("Add", ["a", "b"], ["c"]), [ints(1, 2), ints(3)])
    assert outputs[0].tolist() == outputs["c"].tolist() == [4, 5]


MALFORMED = [
    (helper.make_node("Frobnicate", ["x"], ["y"], "here"), "'here'.*Frobnicate is not supported"),
    (helper.make_node("Thing", ["x"], ["y"], "here", domain="acme"), "'here'.*acme.Thing is not supported"),
    (helper.make_node("Reindex", ["x"], ["y"], "here"), "'here'.*Reindex is not supported"),
    (helper.make_node("reference", ["x"], ["y"], "here", domain="onnx", op="", model=""), "'here'.*not supported"),
    (helper.make_node("Relu", ["gone"], ["y"], "here"), "'here' reads 'gone', which nothing defines"),
    (helper.make_node("Relu", ["y"], ["y"], "here"), "'here' reads 'y', which depends on itself"),
    (helper.make_node("Relu", ["x"], ["x"], "here"), "'x' is defined twice"),
    (helper.make_node("Relu", ["x"], ["z"], "here"), "nothing defines 'y'"),
    (helper.make_node("Relu", ["x", "x"], ["y"], "here"), "'here'.*cannot have 2 inputs"),
    (helper.make_node("Add", ["x", ""], ["y"], "here"), "'here'.*input B is missing"),
    (helper.make_node("Relu", ["x"], ["y"], "here", alpha=1.0), "'here'.*no attribute 'alpha'"),
    (helper.make_node("Softmax", ["x"], ["y"], "here", axis="last"), "'here'.*'axis' must be of type INT"),
    (helper.make_node("Softmax", ["x"], ["y"], "here", axis=2), "'here'.*axis 2 is out of range"),
    (helper.make_node("Concat", ["x"], ["y"], "here"), "'here'.*'axis' is missing"),
    (helper.make_node("Cast", ["x"], ["y"], "here", to=999), "'here'.*999 is not one of"),
    (helper.make_node("MatMul", ["x", "x"], ["y"], "here"), "'here'.*inner dimension"),
]


@pytest.mark.parametrize(("node", "cause"), MALFORMED, ids=[cause for _, cause in MALFORMED])
def test_malformed_nodes(node, cause):
    net = Net()
    net.formal(F32, [2, 3], "x")
    net.nodes.append(node)
    with pytest.raises(opdock.Error, match=cause):
        opdock.load(net.model("y"))


@pytest.mark.parametrize(("opset", "cause"), [(6, "older than 7"), (999, "opset 999")])
def test_opsets_out_of_range(opset, cause):
    net = Net(opset)
    with pytest.raises(opdock.UnsupportedError, match=cause):
        net.run(net.Add(net.input(draw(2)), F32(1)))


def test_a_tensor_whose_data_does_not_fill_its_shape():
    net = Net()
    y = net.Cast(net.constant(draw(4), "w"), to=code(np.int32))
    net.initializers[0].dims[0] = 5
    with pytest.raises(opdock.ModelError, match=r"'w'.*takes 20 bytes, but it has 16"):
        net.run(y)
