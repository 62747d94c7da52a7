"""The caller's side: invoke, deploy, delete. boto3 is imported only when AWS is called."""

from omni_sm_serve.aws.client import Client
from omni_sm_serve.aws.control import delete, deploy
from omni_sm_serve.aws.deployment import Deployment
from omni_sm_serve.aws.result import Media, Result
from omni_sm_serve.aws.wire import Reply, Request, Socket, Stream

__all__ = ["Client", "Deployment", "Media", "Reply", "Request", "Result", "Socket", "Stream", "delete", "deploy"]
