import contextlib
import threading
from typing import Annotated

import typer

from omni_sm_serve.cli import _target_options as options
from omni_sm_serve.cli._signals import ending_as_by_ctrl_c


def proxy(
    target: options.Target,
    port: Annotated[int, typer.Option(min=0, max=65535, help="On 127.0.0.1. 0 takes a free one.")] = 8000,
    mode: options.KindOption = options.EndpointKind.realtime,
    s3_input: options.S3Input = None,
    timeout: options.Timeout = 3600,
    region: options.Region = None,
    api_key: options.ApiKey = None,
    component: options.Component = None,
) -> None:
    """Serve OpenAI's API and a playground on this machine, in front of an endpoint or a container."""
    from omni_sm_serve.aws import Client
    from omni_sm_serve.proxy.app import Proxy, Upstream
    from omni_sm_serve.proxy.server import serving

    options.check_s3_input(s3_input, mode)
    client = Client(target, region=region, timeout=timeout, api_key=api_key, component=component)
    upstream = Upstream(target, mode is options.EndpointKind.asynchronous, s3_input, region, component)
    with contextlib.suppress(KeyboardInterrupt), ending_as_by_ctrl_c(), serving(Proxy(client, upstream), port) as url:
        print(f"Playground: {url}/")
        print(f"For OpenAI's clients: export OPENAI_BASE_URL={url}/v1 OPENAI_API_KEY=unused", flush=True)
        threading.Event().wait()
