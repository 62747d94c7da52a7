"""LTX-2 makes video with sound."""

from omni_sm_serve.models.family import Family, Traits

FAMILY = Family("ltx2", pipelines={"LTX2*": Traits(usual_frames=121)})
