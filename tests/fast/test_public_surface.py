"""What a release made public is still there. `scripts/snapshot` writes the files in tests/releases/."""

from pathlib import Path

import pytest
import yaml

from tests.support.surface import breaks, collect, describe

RELEASES = {file.stem: yaml.safe_load(file.read_text()) for file in Path(__file__).parents[1].glob("releases/*.yml")}
# Deliberate breaks, each with its upgrade step in the changelog.
DROPPED_LOG_FIELDS = ("engine.needs_image", "engine.abilities.takes_chat")
for field in DROPPED_LOG_FIELDS:
    del RELEASES["f8bf6f9"]["log fields"]["other lines"][field]


@pytest.fixture(scope="module")
def surface():
    return collect()


@pytest.mark.parametrize("section", ["exports", "commands", "settings", "routes", "log fields", "metrics"])
def test_nothing_that_was_released_has_gone_or_changed(surface, section):
    assert RELEASES
    for commit, released in RELEASES.items():
        assert released[section]
        found = list(breaks(released[section], surface[section], section))
        assert not found, "\n".join([f"Since release {commit}:", *found])


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda a, b=1, new=0, *, c=2, newer=0: None, None),
        (lambda a=0, b=1, c=2: None, None),
        (lambda a, *, c=2: None, "has lost b"),
        (lambda renamed, b=1, *, c=2: None, "has lost a"),
        (lambda a, new=0, b=1, *, c=2: None, "by position was"),
        (lambda a, *, b=1, c=2: None, "by position was"),
        (lambda a, /, b=1, *, c=2: None, "has lost a"),
        (lambda a, b, *, c=2: None, "required has gained b"),
        (lambda a, b=1, *, c=2, new: None, "required has gained new"),
        (lambda a, b=1, *, c=3: None, "c was 2, and is 3"),
    ],
)
def test_a_signature_may_only_grow(function, complaint):
    found = "\n".join(breaks(describe(lambda a, b=1, *, c=2: None), describe(function)))
    assert complaint in found if complaint else not found
