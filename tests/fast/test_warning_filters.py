"""A slip in a filter is silent: it only stops matching."""

import subprocess
import sys

import pytest

WARN = "import warnings; warnings.warn_explicit('old', DeprecationWarning, 'file.py', 1, module={!r})"
OURS = ["omni_sm_serve", "omni_sm_serve.engine.reporter"]


@pytest.mark.parametrize("module", [*OURS, __name__])
def test_our_warning_is_an_error(module):
    with pytest.raises(DeprecationWarning):
        exec(WARN.format(module))


@pytest.mark.parametrize("module", [*OURS, "torch"])
def test_in_a_child_process_only_our_warning_is_an_error(module):
    child = subprocess.run([sys.executable, "-c", WARN.format(module)], capture_output=True, text=True)
    assert (child.returncode, "DeprecationWarning: old" in child.stderr) == (
        (1, True) if module in OURS else (0, False)
    )
