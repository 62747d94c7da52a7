"""The caller's side: invoke an endpoint or a container. boto3 is imported only when AWS is called."""

from omni_sm_serve.aws.client import Client
from omni_sm_serve.aws.result import Media, Result
from omni_sm_serve.aws.wire import Reply, Request, Socket, Stream

__all__ = ["Client", "Media", "Reply", "Request", "Result", "Socket", "Stream"]
