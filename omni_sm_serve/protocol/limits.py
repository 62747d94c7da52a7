"""Defines the fixed limits. docs/limits.md states them, and a test keeps it true."""

import math

KIB = 2**10
MIB = 2**20

ATTRIBUTE_CHARS = 1024  # SageMaker's own limit
ERROR_BYTES = 2047  # SageMaker cuts at 2,048 characters
RESPONSE_HEADER_BYTES = 3800  # under 4 KB with what the server adds

JSON_DEPTH = 64
JSON_ELEMENTS = 150_000
JSON_TEXT_BYTES = 12 * MIB  # besides long base64 strings. It is parsed in one step, which holds the GIL
STACKED_ADAPTERS = 8
PROMPT_CHARS = 32_000
CONVERSATION_CHARS = 1_000_000  # about 250,000 tokens
BATCH_CHARS = 100_000
SPEECH_CHARS = 100_000  # about two hours, in pieces
SPEECH_BYTES = 2048 * MIB  # of a whole reply, which waits in a temporary file
PIECES_AT_ONCE = 8  # of one reply
SPARE_PIECES = 24  # of all replies together, besides the next piece of each
TRANSCRIPT_CHARS = 4000  # far more than anyone says in a clip's 30 s
LABEL_CHARS = 1000
FORM_PARTS = 1000  # the engine's own limit
FORM_TEXT_BYTES = MIB  # the engine's own limit
SOCKET_MESSAGE_BYTES = 16 * MIB  # the engine's own limit
SMALL_MESSAGE_BYTES = 256 * KIB  # a larger one waits for its turn to be read

IMAGE_PIXELS = 64_000_000  # of an input. Decoding takes 4 bytes a pixel, and converting up to three times that
# An input image is scaled down to this, or to the size that was asked for if that is more. Pipelines use about 1024².
USEFUL_PIXELS = 1536**2
VOICE_SECONDS = (1, 30)  # the engine's own limit
VOICE_BYTES = 10 * MIB  # the engine's own limit
FETCH_SECONDS = 45.0
SAGEMAKER_BYTES = 6 * MIB  # of InvokeEndpoint's request and of its reply, in SageMaker's API model
# SageMaker allows 60 s, and a stream 8 minutes. A second less lets the caller learn the cause.
REALTIME_SECONDS, REALTIME_STREAM_SECONDS = 59.0, 479.0

UPLOAD_PAUSE_SECONDS = 15.0
UPLOAD_BYTES_PER_SECOND = 32 * KIB

S3_TRANSFERS = 32
S3_SECONDS = 45.0  # under SageMaker's 60, so that a caller learns the cause
S3_BYTES_IN_THAT_TIME = 100 * MIB

STORE_SECONDS = 10.0  # for a record. Media get as long as from S3
PAGE_ITEMS = 100
VOICE_NAME_CHARS = 256
VOICE_FRESH_SECONDS = 4.0  # how old an instance's knowledge of a stored voice may be
JOB_LOST_SECONDS = 45.0
LINK_SECONDS = 3600

# For OMNI_SM_ADAPTERS.
ADAPTER_FRESH_SECONDS = 4.0  # how old an instance's knowledge of an adapter may be
ADAPTER_SETTLE_SECONDS = 3.0  # how long a folder's files must have been left alone
ADAPTER_OUTAGE_SECONDS = 3600.0  # how long a cached adapter goes on while its place cannot be read
ADAPTER_ROOM_SECONDS = 45.0  # how long a fetch waits for room in the cache

QUEUE_BODIES = 10  # the gateway holds this many times OMNI_SM_MAX_BODY_MB
SMALL_BODY_BYTES = 64 * KIB  # a body this small is accepted even when that budget is used up
OVERTAKE_SECONDS = 30.0


def s3_seconds(size: int) -> float:
    return S3_SECONDS * math.ceil(size / S3_BYTES_IN_THAT_TIME)
