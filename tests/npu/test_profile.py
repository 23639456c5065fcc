import numpy as np
import pytest

import opdock
from npu.chips import SMALLEST, chip, counters, load, node, noise, profile_text
from opdock_npu.profile import Block, load_profile


def open_chip(backend):
    return opdock.tensor(np.zeros(1, np.int8), backend=backend)


def test_the_built_in_profiles_are_the_backends_devices():
    (info,) = [info for info in opdock.backends() if info.name == "emulated_npu"]
    assert [device.split(":")[0] for device in info.devices] == ["server", "edge"]
    assert load_profile("server").cores > load_profile("edge").cores == 1


def test_a_file_of_version_1_keeps_its_meaning():
    profile = load_profile(str(SMALLEST))
    assert (profile.cores, profile.clock_mhz, profile.slots) == (3, 800, 2)
    assert list(vars(profile.memory).values()) == [2**31, 64, 120, 32]
    assert list(vars(profile.dma).values()) == [64, 64, 256, 64]
    assert (profile.matrix.float16, profile.matrix.int8) == (Block(16, 16, 16), Block(16, 32, 16))
    assert list(vars(profile.vector).values()) == [64, 4]
    assert list(vars(profile.buffers).values()) == [4096, 1024, 1024, 2048, 8192]
    assert list(vars(profile.control).values()) == [4, 20, True]


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + profile_text().encode(),
        profile_text().replace("\n", "\r\n").encode(),
        profile_text(cores="1.0", clock_mhz="8e2").encode(),
    ],
    ids=["BOM", "CRLF", "floats"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, saved):
    (tmp_path / "my chip.toml").write_bytes(saved)
    assert load_profile(str(tmp_path / "my chip.toml")) == load_profile("edge")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": None}, "version is missing"),
        ({"version": "2\nteleporters = 1"}, "version is 2.*upgrade opdock"),
        ({"cores": 0}, "cores must be a whole number from 1 to 256, not 0"),
        ({"cores": 1.5}, "cores must be a whole number"),
        ({"cores": "true"}, "cores must be a whole number"),
        ({"clock_mhz": "nan"}, "clock_mhz must be a number"),
        ({"load": '"fast"'}, "dma.load must be a number.*'fast'"),
        ({"bytes_per_cycle": -1}, "memory.bytes_per_cycle must be"),
        ({"lanes": None}, "vector.lanes is missing"),
        ({"lanes": "64\nlane = 3"}, r"vector.lane is not a field; did you mean vector.lanes\?"),
        ({"int8": "[16, 32]"}, r"matrix.int8 must be \[rows, depth, columns\]"),
        ({"float16": "[16, 16, 7]"}, "matrix.float16 must be"),
        ({"double_buffering": 1}, "control.double_buffering must be true or false"),
        ({"staging": 1 << 40}, "buffers.staging must be"),
        ({"cores": "= 1"}, "line 3"),
    ],
)
def test_a_malformed_profile_names_the_field(tmp_path, changes, message):
    with pytest.raises(opdock.Error, match=message):
        open_chip(chip(tmp_path, **changes))


@pytest.mark.parametrize(("name", "least"), vars(load_profile(str(SMALLEST)).buffers).items())
def test_a_buffer_too_small_for_one_tile_is_named(tmp_path, name, least):
    with pytest.raises(opdock.Error, match=f"buffers.{name} is {least - 1:,} bytes, too small for one tile"):
        open_chip(chip(tmp_path, **{name: least - 1}))


@pytest.mark.parametrize(
    ("contents", "message"),
    [(None, "there is no profile"), (profile_text().encode("utf-16"), "not UTF-8"), (b"#" * 70000, "64 KiB")],
    ids=["missing", "UTF-16", "huge"],
)
def test_an_unreadable_file_is_refused(tmp_path, contents, message):
    if contents:
        (tmp_path / "chip.toml").write_bytes(contents)
    with pytest.raises(opdock.Error, match=message):
        open_chip(f"emulated_npu:{tmp_path / 'chip.toml'}")


def test_each_model_sees_the_file_as_it_is_when_loading(tmp_path):
    path, feeds, models = tmp_path / "chip.toml", {"x": noise(8)}, []
    for barrier in (0, 1000):
        path.write_text(profile_text(barrier_cycles=barrier))
        models.append(load([node("Relu", "x", "y")], feeds, backend=f"emulated_npu:{path}"))
    first, second = (counters(model, feeds)[0]["cycles"] for model in models)
    assert second - first == 1000


def test_a_model_that_does_not_fit_is_refused_and_memory_comes_back(tmp_path):
    backend, feeds = chip(tmp_path, bytes=400_000), {"x": noise(1, 256)}

    def layer(width):
        return load([node("MatMul", "x w", "y")], feeds, {"w": noise(256, width)}, backend)

    with pytest.raises(opdock.Error, match=r"no room for 524,288 more bytes.*memory\.bytes is 400,000"):
        layer(1024)
    for _ in range(3):
        assert layer(512).run(feeds)["y"].shape == (1, 512)
