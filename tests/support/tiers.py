"""Decides in which tier a test first runs. Each tier also runs all tests of the tiers before it."""

import pytest

TIERS = ("default", "ci", "full")
DEFAULT_MODELS = ("image", "video", "tts-base")
CI_MODELS = (*DEFAULT_MODELS, "klein", "edit", "image-to-video", "speech", "audio", "tts", "omni", "text")
AUTOREGRESSIVE_MODELS = ("tts-base", "tts", "omni", "text", "bagel", "cosyvoice3")


def on(model, *values, marks=None):
    """Returns a case for `parametrize` whose first value is the model that it runs on."""
    return pytest.param(model, *values, marks=[pytest.mark.model(model), *([marks] if marks else [])])


def models_of(item):
    """Returns the shared engines that the test's closest `model` marker names. Without one, that is `image`."""
    if marker := item.get_closest_marker("model"):
        return marker.args
    return ("image",) if "served" in item.fixturenames else ()


def tier_of(item):
    """Returns the tier that the test's closest `tier` marker names. Without one, the engines that it needs decide."""
    if marker := item.get_closest_marker("tier"):
        (tier,) = marker.args
        assert tier in TIERS, f"{item.nodeid} names the tier {tier!r}. Choose from {TIERS}."
        return tier
    if "launch" in item.fixturenames or not set(models_of(item)) <= set(CI_MODELS):
        return "full"
    return "default" if set(models_of(item)) <= set(DEFAULT_MODELS) else "ci"


def is_in(tier, item):
    return TIERS.index(tier_of(item)) <= TIERS.index(tier)
