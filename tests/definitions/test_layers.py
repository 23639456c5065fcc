"""Attention, Einsum, transforms, samplers and random draws."""

import numpy as np
import pytest

import opdock
from definitions.oracle import Fixed, assert_agrees, assert_same, draw, one_node, run


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("...ij,...j->...i", [(2, 1, 3, 4), (5, 4)]),
        ("iij,jk", [(3, 3, 2), (2, 4)]),
        ("iii->", [(3, 3, 3)]),
        ("ab,cd->ac", [(2, 3), (4, 5)]),
        ("ij,ij->j", [(1, 3), (4, 3)]),
        ("bA, a", [(2, 3), (4,)]),
        (",i->i", [(), (3,)]),
        ("ij,jk", [(2, 0), (0, 3)]),
    ],
)
@pytest.mark.parametrize("symbolic", [False, True])
def test_einsum(equation, shapes, symbolic):
    operands = [draw(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert_same(run("Einsum", *operands, equation=equation, symbolic=symbolic), np.einsum(equation, *operands))


@pytest.mark.parametrize("equation", ["ij,jk", "i->i", "ij->ii", "ij->k", "i.j", "ii", "......"])
def test_a_bad_equation_is_refused(equation):
    with pytest.raises(opdock.Error, match="Einsum"):
        run("Einsum", draw(2, 3), equation=equation)


@pytest.mark.parametrize("shared_heads", [1, 2, 4])
@pytest.mark.parametrize("attributes", [{}, {"is_causal": 1}, {"softcap": 2.0, "scale": 0.7}], ids=str)
def test_attention_with_a_cache(shared_heads, attributes):
    keys = [draw(2, shared_heads, length, 8, seed=seed) for seed, length in enumerate([3, 3, 5, 5])]
    inputs = draw(2, 4, 3, 8), *keys[:2], draw(2, 4, 3, 8, seed=9), *keys[2:]
    assert_agrees("Attention", *inputs, outputs=4, opset=23, **attributes)


def test_attention_gives_zeros_to_a_blind_query_and_does_not_hide_a_nan():
    q, mask = draw(1, 1, 3, 4), np.array([[1, 1], [0, 0], [1, 0]], bool)
    q[0, 0, 0, 0] = np.nan
    y = run("Attention", q, draw(1, 1, 2, 4), np.ones((1, 1, 2, 1), np.float32), mask, opset=23)
    assert_same(y.ravel(), np.float32([np.nan, 0, 1]))


@pytest.mark.parametrize("length", [5, 8, 11, 2500])
@pytest.mark.parametrize("inverse", [0, 1])
@pytest.mark.parametrize("onesided", [0, 1])
def test_dft(length, inverse, onesided):
    x = draw(2, 8, 3, 1 if onesided and not inverse else 2)
    transform = [[np.fft.fft, np.fft.rfft], [np.fft.ifft, np.fft.irfft]][inverse][onesided]
    y = transform(x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1], length, 1)
    expected = np.stack([y.real, y.imag] if np.iscomplexobj(y) else [y], -1)
    scalars = Fixed(np.int64(length)), Fixed(np.int64(1))
    assert_same(run("DFT", x, *scalars, inverse=inverse, onesided=onesided), expected)


def test_stft_drops_a_partial_frame():
    assert_agrees("STFT", draw(2, 45, 1), Fixed(np.int64(7)), Fixed(draw(16)))


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_grid_sample(mode, padding_mode, align_corners):
    attributes = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    assert_agrees("GridSample", draw(2, 3, 4, 5), draw(2, 6, 3, 2) * 1.5, **attributes)


def test_a_wild_grid_stays_inside_the_image():
    grid = np.float32([[[[1e30, 0], [-1e30, 0], [np.nan, 0]]]])
    y = run("GridSample", np.full((1, 1, 2, 2), 5, np.float32), grid)
    assert_same(y.ravel(), np.float32([0, 0, np.nan]))


REGIONS = np.float32([[0, 0, 9, 7], [2.2, 1.4, 4.1, 6.6], [-4, -3, 5, 5], [6, 5, 30, 30], [3, 3, 3, 3]])


@pytest.mark.parametrize("sampling_ratio", [0, 2])
@pytest.mark.parametrize("transformation", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align(sampling_ratio, transformation, mode):
    attributes = {"mode": mode, "output_height": 2, "output_width": 3, "coordinate_transformation_mode": transformation}
    inputs = draw(2, 3, 7, 8), REGIONS, np.array([0, 1, 1, 0, 1])
    assert_agrees("RoiAlign", *inputs, sampling_ratio=sampling_ratio, spatial_scale=0.8, opset=21, **attributes)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("MaxRoiPool", [draw(2, 3, 7, 8), np.insert(REGIONS, 0, 1, 1)], {"pooled_shape": [2, 3], "opset": 21}),
        ("LRN", [draw(2, 6, 3, 3)], {"size": 3, "alpha": 0.5}),
        ("LpNormalization", [np.float32([[0, 0], [3, -4]])], {"p": 1}),
        ("GlobalLpPool", [draw(2, 3, 4, 5)], {"p": 3, "opset": 21}),
        ("GroupNormalization", [draw(2, 6, 5), draw(6), draw(6, seed=1)], {"num_groups": 3}),
        ("Det", [draw(2, 3, 3)], {}),
        ("Mean", [draw(2, 1), draw(3), draw(2, 3)], {}),
        ("Conv", [draw(1, 4, 7, 6), draw(6, 2, 3, 2)], {"group": 2, "strides": [2, 3], "auto_pad": "SAME_LOWER"}),
        (
            "DeformConv",
            [draw(2, 4, 5, 5), draw(6, 2, 2, 3), draw(2, 24, 3, 3) * 2, draw(6), draw(2, 12, 3, 3)],
            {"group": 2, "offset_group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 1, 1, 1]},
        ),
    ],
)
def test_agreement(op, inputs, attributes):
    assert_agrees(op, *inputs, **attributes)


@pytest.mark.parametrize(
    ("op", "attributes", "mean", "deviation"),
    [
        ("RandomNormalLike", {"mean": 2.0, "scale": 3.0}, 2, 3),
        ("RandomUniformLike", {"low": -1.0, "high": 5.0}, 2, 3**0.5),
        ("Multinomial", {"sample_size": 200}, 99.5, 200 / 12**0.5),
    ],
)
def test_distributions(op, attributes, mean, deviation):
    y = run(op, np.zeros((200, 200), np.float32), seed=1.0, **attributes)
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), rel=0.03)


@pytest.mark.parametrize(("attributes", "repeats"), [({}, False), ({"seed": 3.0}, True)])
def test_only_a_seed_repeats_draws(attributes, repeats):
    model = opdock.load(one_node("RandomUniform", shape=[64], **attributes)[0], backend="cpu")
    assert np.array_equal(model.run({})["y0"], model.run({})["y0"]) == repeats


def test_dropout_scales_what_it_keeps():
    y, kept = run("Dropout", np.ones(9000, np.float32), np.float32(0.75), np.True_, seed=1, outputs=2)
    assert_same(y, np.float32(kept * 4))
    assert kept.mean() == pytest.approx(0.25, abs=0.02)
