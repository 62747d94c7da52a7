"""`python -m omni_sm_serve.local.tiny`: another name for `python -m omni_sm_serve.tiny`."""

import runpy

if __name__ == "__main__":
    runpy.run_module("omni_sm_serve.tiny", run_name="__main__")
