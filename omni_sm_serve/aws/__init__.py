"""Provides the clients that invoke, deploy and delete endpoints. boto3 is imported only when AWS is called."""

from omni_sm_serve.aws.control.commands import delete, deploy, rollback, update
from omni_sm_serve.aws.control.deployment import Deployment
from omni_sm_serve.aws.runtime.async_client import AsyncClient, AsyncSocket, AsyncStream, AsyncSubmission
from omni_sm_serve.aws.runtime.client import Client
from omni_sm_serve.aws.runtime.result import Media, Result
from omni_sm_serve.aws.runtime.submissions import Submission
from omni_sm_serve.aws.runtime.transport import Reply, Request, Socket, Stream

__all__ = [
    "AsyncClient",
    "AsyncSocket",
    "AsyncStream",
    "AsyncSubmission",
    "Client",
    "Deployment",
    "Media",
    "Reply",
    "Request",
    "Result",
    "Socket",
    "Stream",
    "Submission",
    "delete",
    "deploy",
    "rollback",
    "update",
]
