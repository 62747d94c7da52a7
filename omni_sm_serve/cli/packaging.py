"""Defines the command that puts a model in S3: package."""

import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from omni_sm_serve.cli.options import Region
from omni_sm_serve.cli.signals import signals_as_ctrl_c
from omni_sm_serve.errors import OmniError, quoted


def package(
    model: Annotated[str, typer.Argument(help="A folder, a hub id, or a short name such as flux2-klein.")],
    destination: Annotated[str, typer.Argument(metavar="S3_URI", help="A prefix for this model alone.")],
    adapter: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME=]PATH", help="A LoRA's file, folder or hub id, for adapters/. May be repeated."),
    ] = None,
    revision: Annotated[str | None, typer.Option(help="The model's branch, tag or commit on the hub.")] = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Files to send that would be left out. May be repeated.")
    ] = None,
    region: Region = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and list the files, and do not call AWS.")] = False,
) -> None:
    """Put a model and its adapters in S3, for `deploy --model-data`. Run it again to send what is missing."""
    from omni_sm_serve import progress, s3
    from omni_sm_serve.aws import sdk
    from omni_sm_serve.packaging import summary
    from omni_sm_serve.packaging.artifact import compose
    from omni_sm_serve.packaging.sync import sync

    bucket, folder = _bucket_and_folder(destination)
    session = None if dry_run else sdk.open_session(region)
    with signals_as_ctrl_c(), tempfile.TemporaryDirectory(prefix="omni-sm-") as scratch, progress.on_stderr() as report:
        artifact = compose(model, revision, adapter or [], keep or [], Path(scratch), report)
        for line in (*summary.omissions(artifact), *(f"Warning: {warning}" for warning in artifact.warnings)):
            print(line, file=sys.stderr)
        if session:
            from omni_sm_serve.packaging.prefix import Prefix  # needs boto3

            try:
                changes = sync(artifact, Prefix(bucket, folder, session), report)
            except KeyboardInterrupt:
                print("Stopped. Run the same command again to resume, before you deploy.", file=sys.stderr)
                raise
    uri, everything = f"{s3.SCHEME}{bucket}/{folder}", summary.amount(artifact, list(artifact.files))
    if not session:
        print(*(f"{file.size:>16,}  {path}" for path, file in artifact.files.items()), sep="\n")
        print(f"{uri} would hold {everything}.")
        return
    print(f"{uri} holds {everything}. This run sent {summary.amount(artifact, changes.send)}.")
    if deleted := [path or "./" for path in changes.delete if path not in changes.send]:
        print(f"Deleted, as no part of the artifact: {summary.some(deleted)}")
    if changes.other_adapters:
        print(f"These adapters were there already, and stay unchecked: {summary.some(sorted(changes.other_adapters))}")
    has_adapters = bool(artifact.adapters or changes.other_adapters)
    print(f"Deploy it with:\n  {summary.deploy_command(artifact, uri, region, has_adapters=has_adapters)}")


def _bucket_and_folder(uri: str) -> tuple[str, str]:
    from omni_sm_serve import s3

    bucket, key = s3.split(uri)
    key = key.removesuffix("/")
    if key.endswith((".tar.gz", ".tgz")) or {"", ".", ".."} & {part.strip() for part in key.split("/")}:
        raise OmniError(f"The artifact needs a prefix of its own, such as s3://{bucket}/my-model/, not {quoted(uri)}.")
    return bucket, f"{key}/"
