"""The com.microsoft operators, against ONNX Runtime."""

import numpy as np
import pytest

import opdock

from .nets import F32, Net, assert_same, draw, ints, session

X, ROW = draw(2, 3, 16), draw(16)
ANGLES = np.arange(12, dtype=F32)[:, None] * np.linspace(1, 0.01, 8, dtype=F32)
COS, SIN = np.cos(ANGLES), np.sin(ANGLES)
MASK = np.int32([[1, 1, 0], [0, 1, 1]])


def octets(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(256, size=shape).astype(dtype)


def check(op, *inputs, outputs=1, wanted=None, fed=1, atol=2e-5, **attributes):
    net = Net()
    inputs = [net.input(item) if n < fed and item is not None else item for n, item in enumerate(inputs)]
    names = net.node(f"com.microsoft.{op}", *inputs, outputs=outputs, **attributes)
    names = [names] if outputs == 1 else [names[n] for n in wanted or range(outputs)]
    net.matches_onnxruntime(*names, atol=atol)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("Gelu", [X], {}),
        ("BiasGelu", [X, ROW], {}),
        ("FastGelu", [X], {}),
        ("FastGelu", [X, ROW], {}),
        ("QuickGelu", [X], {"alpha": 1.0}),
        ("SkipLayerNormalization", [X, -X / 2, ROW], {}),
        ("SkipLayerNormalization", [X, draw(3, 16), *draw(3, 16)], {"epsilon": 0.1, "outputs": 4, "wanted": [0, 3]}),
        ("SkipSimplifiedLayerNormalization", [X, X * X, *draw(2, 16)], {"outputs": 4, "wanted": [0, 3]}),
        ("FusedMatMul", [X, draw(2, 5, 16)], {"transB": 1, "alpha": 0.5}),
        ("FusedMatMul", [draw(4, 2, 3), draw(4, 2, 5)], {"transBatchA": 1, "transA": 1, "transBatchB": 1}),
        ("FusedGemm", [X[0], draw(16, 4), draw(4)], {"activation": "LeakyRelu", "activation_alpha": 0.2}),
        ("FusedConv", [draw(1, 2, 4, 4), draw(3, 2, 1, 1), draw(3), draw(1, 3, 4, 4)], {"activation": "Relu"}),
        ("FusedConv", [draw(1, 2, 4, 4), draw(3, 2, 3, 3)], {"activation": "Clip", "activation_params": [0.0, 1.0]}),
        ("RotaryEmbedding", [X, ints([4, 5, 6], [0, 1, 2]), COS, SIN], {}),
        ("RotaryEmbedding", [draw(2, 2, 3, 16), ints(5), COS, SIN], {"interleaved": 1}),
        ("RotaryEmbedding", [draw(2, 3, 64), ints(1), COS, SIN], {"num_heads": 2, "rotary_embedding_dim": 16}),
        ("DynamicQuantizeMatMul", [X, octets(16, 5), F32(0.01), np.uint8(120), draw(5)], {}),
        ("MatMulIntegerToFloat", [octets(3, 16), octets(16, 5), F32(0.01), draw(5) / 99, np.uint8(3)], {}),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_layers(op, inputs, attributes):
    check(op, *inputs, **attributes)


def test_diffusion_layers():  # ONNX Runtime has these for GPUs only
    net = Net()
    x, (signal, gate) = net.input(X), np.split(X + ROW, 2, -1)
    curve = net.Gelu(net.input(gate))
    gated, added, curve = net.run(
        net.node("com.microsoft.BiasSplitGelu", x, ROW), net.node("com.microsoft.BiasAdd", x, ROW, x), curve
    )
    assert_same([gated, added], [signal * curve, X + ROW + X])


def test_embeddings():
    tables = draw(9, 16), draw(5, 16), draw(2, 16)
    check(
        "EmbedLayerNormalization", MASK * 7, 1 - MASK, *tables, ROW, -ROW, np.int32([[1, 1, 0], [1, 0, 0]]), outputs=3
    )


@pytest.mark.parametrize("mask", [None, MASK, np.int32([3, 1]), np.int32([3, 2, 1, 0]), np.int32([np.tri(3).T] * 2)])
def test_attention_masks(mask):
    check("Attention", X, draw(16, 24) / 4, draw(24), mask, num_heads=2)


def test_attention_with_a_past_a_bias_and_uneven_widths():
    past, bias = draw(2, 2, 2, 4, 4), draw(1, 2, 3, 3)
    check("Attention", X, draw(16, 24) / 4, draw(24), None, past, num_heads=2, unidirectional=1, outputs=2)
    check(
        "Attention", X, draw(16, 20) / 4, draw(20), MASK, None, bias, num_heads=2, qkv_hidden_sizes=[8, 8, 4], scale=0.3
    )
    scales = F32([0.01]), F32([0.002])
    check(
        "QAttention", octets(2, 3, 16), octets(16, 24), draw(24), *scales, MASK, *np.uint8([[128], [125]]), num_heads=2
    )


def test_multi_head_attention():
    k, v = draw(2, 2, 3, 16)
    check("MultiHeadAttention", X, k, v, draw(48), MASK, draw(2, 1, 3, 3), num_heads=4, fed=3)
    check("MultiHeadAttention", X, *draw(2, 2, 4, 5, 4), draw(48), num_heads=4, fed=3)
    past = draw(2, 2, 4, 5, 4)
    check("MultiHeadAttention", X, k, v, None, None, None, *past, num_heads=4, unidirectional=1, outputs=3, fed=8)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"packed": True, "scale": 0.1},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 2},
        {"softcap": 1.5},
        {"sinks": draw(4)},
        {"smooth_softmax": 1},
        {"capacity": 9},
    ],
    ids=" ".join,
)
def test_group_query_attention_decodes_a_ragged_batch(options):
    net, options = Net(), dict(options)
    packed, sinks, capacity = options.pop("packed", False), options.pop("sinks", None), options.pop("capacity", 0)
    x = net.formal(F32, [2, "new", 128], "x")
    qkv = [x, None, None] if packed else net.Split(x, ints(64, 32, 32), axis=2, outputs=3)
    past = [net.formal(F32, [2, 2, "past", 16], name) for name in "kv"]
    lengths = net.formal(np.int32, [2], "last"), net.formal(np.int32, [], "total")
    inputs = *qkv, *past, *lengths, *((COS, SIN) if "do_rotary" in options else (None, None)), None, None, sinks
    model = net.model(
        *net.node("com.microsoft.GroupQueryAttention", *inputs, num_heads=4, kv_num_heads=2, outputs=3, **options)
    )
    ours, theirs = opdock.load(model), session(model)
    cache = np.zeros((2, 2, 2, capacity, 16), F32)
    for step in range(4):
        last = np.int32([3, 1]) + step
        feeds = {"x": draw(2, 1 if step else 4, 128, seed=step), "k": cache[0], "v": cache[1], "last": last}
        feeds["total"] = np.array(4 + step, np.int32)
        (y, *present), (wanted, *cache) = ours.run(feeds).values(), theirs.run(None, feeds)
        assert_same([y[0], y[1, :2]], [wanted[0], wanted[1, :2]])  # what padding gives is not specified
        for actual, expected in zip(present, cache, strict=True):
            assert actual.shape == expected.shape
            assert_same(*([rows[n, :, : last[n] + 1] for n in range(2)] for rows in (actual, expected)))


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("depth", [32, 40])
@pytest.mark.parametrize("fed", [1, 4])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_matmul_nbits(bits, depth, fed, has_zeros):
    blocks = -(-depth // 16)
    weights = (
        octets(5, blocks, 2 * bits),
        draw(5, blocks) / 2**bits,
        octets(5, -(-blocks * bits // 8)) if has_zeros else None,
    )
    check("MatMulNBits", draw(2, 3, depth), *weights, None, draw(5), K=depth, N=5, bits=bits, block_size=16, fed=fed)


def test_matmul_nbits_with_float_zero_points():
    weights, sizes = (octets(5, 2, 8), draw(5, 2) / 16), {"K": 32, "N": 5, "bits": 4, "block_size": 16}
    check("MatMulNBits", draw(3, 32), *weights, draw(5, 2) + 7, **sizes)


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, octets(6, 2)), (8, octets(6, 3))])
def test_gather_block_quantized(bits, zeros):
    check(
        "GatherBlockQuantized",
        octets(6, 6 * bits),
        ints([5, 0], [-1, 2]),
        draw(6, 3),
        zeros,
        bits=bits,
        block_size=16,
        fed=2,
    )


BYTES, IN, OUT = octets(2, 3, 4, 4), (F32(0.02), np.uint8(120)), (F32(0.03), np.uint8(100))


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("QLinearAdd", [BYTES, *IN, octets(4), *OUT, *OUT], {}),
        ("QLinearMul", [BYTES, *IN, octets(4), *OUT, OUT[0]], {}),
        ("QLinearSigmoid", [BYTES, *IN, *OUT], {}),
        ("QLinearLeakyRelu", [BYTES, *IN, *OUT], {"alpha": 0.3}),
        ("QLinearSoftmax", [BYTES, *IN, F32(1 / 256), np.uint8(0)], {"opset": 13, "axis": 1}),
        ("QLinearGlobalAveragePool", [BYTES, *IN, *OUT], {"channels_last": 1}),
        ("QLinearAveragePool", [BYTES, *IN, *OUT], {"kernel_shape": [2, 2]}),
        ("QLinearConcat", [*OUT, BYTES, *IN, BYTES, *OUT], {"axis": 1}),
        ("QGemm", [octets(3, 4), *IN, octets(5, 4), *IN, np.int32(draw(5) * 999), F32(0.1), OUT[1]], {"transB": 1}),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_8_bit_operators_are_within_a_step(op, inputs, attributes):
    net = Net()
    y = net.node(f"com.microsoft.{op}", net.input(inputs[0]), *inputs[1:], **attributes)
    net.matches_onnxruntime(net.node("com.microsoft.DequantizeLinear", y, F32(1), np.uint8(0)), rtol=0, atol=1)
