"""Builds the tiny models that the command line names, and prints their folders."""

import argparse
import sys
import textwrap
from pathlib import Path

from omni_sm_serve import tiny
from omni_sm_serve.tiny import NAMES, build


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m omni_sm_serve.tiny", description=tiny.__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    names = textwrap.fill(f"{', '.join(NAMES)} (default: all)", 64, break_on_hyphens=False)
    parser.add_argument("dir", type=Path)
    parser.add_argument("names", nargs="*", metavar="name", help=names)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"no tiny model {', '.join(sorted(unknown))}; choose from {', '.join(NAMES)}")
    for name in arguments.names or NAMES:
        try:
            print(build(name, arguments.dir))
        except ModuleNotFoundError as error:
            if arguments.names or error.name != "onnx":  # which engine 0.28 does not install
                raise
            print(f"{name} is left out, as it needs the package onnx.", file=sys.stderr)


if __name__ == "__main__":
    main()
