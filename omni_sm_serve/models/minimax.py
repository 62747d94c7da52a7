"""MiniMax-H3 makes video, of a length that it chooses itself."""

from omni_sm_serve.models.family import Family, Traits

FAMILY = Family("minimax", pipelines={"MiniMaxH3Decoder*": Traits(), "MiniMax*": Traits(chooses_length=True)})
