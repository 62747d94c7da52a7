"""Helios makes video. Its layers are renamed as those of `wan` are."""

from omni_sm_serve.models.family import Family, Traits

FAMILY = Family("helios", pipelines={"Helios*": Traits(image_input="never", usual_frames=132)})
