import pickle

import pytest

import tilegrad
from tilegrad import Target


@pytest.mark.parametrize(
    ("name", "half", "single", "mebibytes"),
    [
        ("mk1", 124.5, 31.1, 304),
        ("mk2", 250, 62.6, 897),
        ("bow", 348.6, 87.1, 897),
        ("c600", 280, 70, 897),
    ],
)
def test_built_in_targets_have_the_published_peaks(name, half, single, mebibytes):
    target = Target.load(name)
    teraflops = 2 * target.tiles * target.clock_hz / 1e12
    assert teraflops * target.half_macs == pytest.approx(half, rel=0.01)
    assert teraflops * target.float_macs == pytest.approx(single, rel=0.01)
    assert target.tiles * target.tile_bytes == mebibytes * 2**20


def test_a_file_states_only_what_differs_from_its_base(tmp_path):
    (path := tmp_path / "wide.toml").write_text('base = "Bow"\ntiles = 2944\n')
    assert (
        Target.load(path)
        == Target.load(str(path))
        == Target.load("bow").replace(name="wide", tiles=2944)
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_a_file_may_come_from_any_editor(tmp_path, encoding, end):
    (path := tmp_path / "t.toml").write_bytes(
        f'name = "é" # two{end}tiles = 2{end}'.encode(encoding)
    )
    assert Target.load(path) == Target.load("mk2").replace(name="é", tiles=2)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (b"tiles = 0", "tiles must be a whole number above 0"),
        (b"tiles = 1.5", "tiles must be a whole number"),
        (b"tiles = true", "tiles must be a whole number"),
        (b"tiles = 1000000000", "at most"),
        (b"half_macs = 1" + b"0" * 30, "half_macs must be"),
        (b"clock_hz = nan", "clock_hz must be"),
        (b"tile = 3", "has no tile"),
        (b'base = "mk9"', "must be one of"),
        (b"name = 3", "must be a string"),
        (b"", "is empty"),
        (b"tiles =", "Cannot read"),
        (b"name = '\xe9'", "not UTF-8"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, complaint):
    (path := tmp_path / "bad.toml").write_bytes(text)
    with pytest.raises(tilegrad.Error, match=complaint):
        Target.load(path)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(tilegrad.Error, match="mk1, mk2, bow, c600"):
        Target.load("mk3")


def test_a_pickled_target_gains_the_figures_that_its_release_lacked():
    old = Target.load("mk2").replace(tiles=8)
    for name in list(vars(old))[list(vars(old)).index("memory_error") :]:
        del vars(old)[name]
    assert pickle.loads(pickle.dumps(old)) == Target.load("mk2").replace(tiles=8)
