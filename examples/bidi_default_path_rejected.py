"""Shows the error that a bidirectional stream gets when it names no path. Needs Python 3.12."""

import argparse
import asyncio
import sys

from aws_sdk_sagemaker_runtime_http2 import models
from aws_sdk_sagemaker_runtime_http2.client import AsyncSageMakerRuntimeHTTP2Client
from aws_sdk_sagemaker_runtime_http2.config import AsyncSageMakerRuntimeHTTP2Config
from smithy_http.aio.crt import AWSCRTHTTPClient

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("endpoint")
args = parser.parse_args()


async def listen():
    config = await AsyncSageMakerRuntimeHTTP2Config.resolve(transport=AWSCRTHTTPClient())
    # The client leaves out the port that AWS uses for these streams.
    config.endpoint_uri = config.endpoint_uri or f"https://runtime.sagemaker.{config.region}.amazonaws.com:8443"
    stream = await AsyncSageMakerRuntimeHTTP2Client(config).invoke_endpoint_with_bidirectional_stream(
        models.InvokeEndpointWithBidirectionalStreamInput(endpoint_name=args.endpoint)
    )
    async with stream:
        _, output = await stream.await_output()
        await output.receive()


try:
    asyncio.run(asyncio.wait_for(listen(), 60))
except models.ModelStreamError as error:
    print(f"Closed with {error.error_code}: {error.message}")
else:
    sys.exit("The stream was not rejected.")
