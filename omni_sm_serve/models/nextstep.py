"""NextStep makes images from text, one token at a time."""

from omni_sm_serve.models.family import Family, Traits

# It names `model` as its denoiser, but never calls that module's `forward`.
_IMAGE = Traits(image_input="never", denoisers=("model.image_out_projector",), speedups=())

FAMILY = Family("nextstep", pipelines={"NextStep11Pipeline": _IMAGE})
