"""The choice of a test's tier, and the cache of what tests build."""

from types import SimpleNamespace

import pytest

from tests.support import cache, tiers


@pytest.mark.parametrize(
    ("fixtures", "markers", "expected"),
    [
        ([], [], ["default", "ci", "full"]),
        (["served"], [], ["default", "ci", "full"]),
        (["served"], [pytest.mark.model("video", "edit")], ["ci", "full"]),
        (["served"], [pytest.mark.tier("full")], ["full"]),
        (["served"], [pytest.mark.model("edit", "ernie")], ["full"]),
        (["launch"], [], ["full"]),
        (["launch"], [pytest.mark.tier("ci")], ["ci", "full"]),
    ],
)
def test_every_test_is_in_a_tier_and_in_those_after_it(fixtures, markers, expected):
    item = SimpleNamespace(fixturenames=fixtures, get_closest_marker={marker.name: marker for marker in markers}.get)
    assert [tier for tier in tiers.TIERS if tiers.is_in(tier, item)] == expected


def test_cache_builds_again_only_after_a_change_or_an_interrupted_build(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "CACHE", tmp_path / "cache")
    source, builds = tmp_path / "source", []

    def build(folder):
        builds.append(source.read_text())
        (folder / "result").write_text(source.read_text())

    def interrupted(folder):
        (folder / "half").touch()
        raise InterruptedError

    source.write_text("one")
    with pytest.raises(InterruptedError):
        cache.copy_cached("thing", [source], interrupted, tmp_path / "copy")
    for index, text in enumerate(["one", "one", "two"]):
        source.write_text(text)
        copy = cache.copy_cached("thing", [source], build, tmp_path / str(index))
        assert {file.name: file.read_text() for file in copy.iterdir()} == {"result": text}
        (copy / "result").write_text("changed by a test")
    assert builds == ["one", "two"]
