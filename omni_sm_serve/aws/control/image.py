"""Looks an image up in ECR. SageMaker needs no such right of the caller, so a failed lookup stops nothing."""

import re

from omni_sm_serve.aws.control.account import AWS_ERRORS, Account, Description
from omni_sm_serve.errors import DeploymentError

_IN_ECR = re.compile(
    r"(?P<registry>\d{12})\.dkr[.-]ecr[\w-]*\.(?P<region>[\w-]+)\.[^/]+/"
    r"(?P<name>[^:@]+)(:(?P<tag>[^@]+))?(@(?P<digest>.+))?"
)


def check_image(account: Account, uri: str) -> None:
    """Raises if SageMaker would refuse the image's manifest."""
    if (found := _IN_ECR.fullmatch(uri)) and found["region"] != account.region:
        account.report(f"Warning: the image is in {found['region']}, and SageMaker pulls only from {account.region}")
        return
    try:
        kind = _describe(account, uri).get("imageManifestMediaType", "")
    except AWS_ERRORS as error:
        account.report(f"The image's manifest was not checked. {error}")
        return
    if "vnd.oci." in kind:
        raise DeploymentError(
            f"The image has an OCI manifest ({kind}), and SageMaker takes only Docker's. Build it again with:\n"
            "  docker buildx build -f docker/Dockerfile --platform linux/amd64 --provenance=false --sbom=false "
            f"--output type=image,name={uri.partition('@')[0]},push=true,oci-mediatypes=false ."
        )


def still_names(account: Account, uri: str, by_digest: str) -> bool:
    """Returns whether `uri` is known to name the same image as `by_digest`. A tag may have moved."""
    try:
        return uri == by_digest or by_digest.partition("@")[2] == _describe(account, uri).get("imageDigest")
    except AWS_ERRORS:
        return False


def _describe(account: Account, uri: str) -> Description:
    if not (found := _IN_ECR.fullmatch(uri)):
        return {}
    wanted = {"imageDigest": found["digest"]} if found["digest"] else {"imageTag": found["tag"] or "latest"}
    images = account.client("ecr", patient=False).describe_images(
        registryId=found["registry"], repositoryName=found["name"], imageIds=[wanted]
    )
    return dict(images["imageDetails"][0])
