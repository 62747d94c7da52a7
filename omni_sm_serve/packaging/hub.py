"""Lists a model on the Hugging Face hub, and reads its files in ranges, so that none has to fit on the disk."""

import contextlib
import functools
import gc
from collections.abc import Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, BinaryIO

from omni_sm_serve.errors import install_hint, quoted
from omni_sm_serve.packaging.files import GIT_SHA1, SHA256, File, PackagingError, Source

if TYPE_CHECKING:
    from huggingface_hub import HfFileSystem

_LOG_IN = "set HF_TOKEN or run `hf auth login`"


def read_repository(hub_id: str, revision: str | None = None) -> Source:
    """Lists one commit, so that a change on the hub cannot mix two versions."""
    if not find_spec("huggingface_hub"):
        raise PackagingError(f"{quoted(hub_id)} is no folder, and the hub needs huggingface-hub. {install_hint('aws')}")
    from huggingface_hub import HfApi, HfFileSystem

    with _explained(hub_id):
        info = HfApi().model_info(hub_id, revision=revision)
        hub, root = HfFileSystem(skip_instance_cache=True), f"{info.id}@{info.sha}"
        listing: Any = hub.find(root, detail=True)
    files = {}
    for path, entry in sorted(listing.items()):
        name = path.removeprefix(f"{root}/")
        checksum = f"{SHA256}:{entry['lfs']['sha256']}" if entry["lfs"] else f"{GIT_SHA1}:{entry['blob_id']}"
        opener = functools.partial(_open, hub, info.id, str(info.sha), name)
        files[name] = File(f"{info.id}/{name}", entry["size"], opener, checksum)
    return Source(info.id, info.id, files, info.sha)


@contextlib.contextmanager
def _open(hub: "HfFileSystem", hub_id: str, commit: str, name: str) -> Iterator[BinaryIO]:
    from huggingface_hub import try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(hub_id, name, revision=commit), str):
        with open(cached, "rb") as stream:
            yield stream
    else:
        with _explained(hub_id), hub.open(f"{hub_id}@{commit}/{name}", "rb", cache_type="none") as stream:
            yield stream
        gc.collect()  # each response holds its body in a cycle, and gigabytes could pile up before a collection


@contextlib.contextmanager
def _explained(hub_id: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise PackagingError(f"{hub_id} is gated. Accept its terms on its page at the hub, and {_LOG_IN}.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise PackagingError(
            f"{quoted(hub_id, 300)} is neither on this machine nor on the hub. If it is private, {_LOG_IN}."
        ) from None
    except errors.RevisionNotFoundError:
        raise PackagingError(f"{hub_id} has no such revision.") from None
    except errors.OfflineModeIsEnabled:
        raise PackagingError(f"{quoted(hub_id, 300)} is no folder, and HF_HUB_OFFLINE keeps the hub closed.") from None
    except Exception as error:  # each major version of huggingface_hub raises the errors of another HTTP library
        raise PackagingError(f"Could not read {hub_id} from the hub: {error}") from error
