"""Cosmos makes video."""

from omni_sm_serve.models.family import Family, Traits

FAMILY = Family("cosmos", pipelines={"Cosmos*": Traits(usual_frames=189)})
