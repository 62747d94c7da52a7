"""Code for one model family that needs torch or the engine. Its facts are in `omni_sm_serve.models`."""
