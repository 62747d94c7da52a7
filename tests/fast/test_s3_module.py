"""What all users of S3 share. The gateway's use of it is in test_s3.py."""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import boto3
import pytest
from botocore.stub import Stubber

from omni_sm_serve import s3
from tests.support.sagemaker import BUCKET, local_s3


@pytest.fixture(scope="module", autouse=True)
def _service():
    with local_s3():
        yield


@pytest.fixture
def store():
    with contextlib.closing(s3.client()) as client:
        yield client


@pytest.mark.parametrize(
    ("uri", "key"), [("s3://b", ""), ("s3://b/", ""), ("s3://b/a/red cat.png", "a/red cat.png"), ("s3://b//a", "/a")]
)
def test_split(uri, key):
    assert s3.split(uri) == ("b", key)


@pytest.mark.parametrize("uri", ["", "b/k", "https://b/k", "s3://", "s3:///k", "s3://my bucket/k", "s3://b/k\n"])
def test_split_refuses(uri):
    with pytest.raises(s3.LocationError, match="is not an S3 location"):
        s3.split(uri)


def test_import_brings_neither_boto3_nor_settings():
    code = "import sys, omni_sm_serve.s3; assert not {'boto3', 'botocore', 'omni_sm_serve.settings'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_retry_mode_is_standard_unless_given():
    config = s3.client(read_timeout=7).meta.config
    assert (config.retries["mode"], config.read_timeout) == ("standard", 7)
    assert s3.client(retries={"mode": "adaptive"}).meta.config.retries["mode"] == "adaptive"


def test_threads_make_clients_from_one_session():
    session = boto3.Session(region_name="eu-west-1")
    with ThreadPoolExecutor(4) as pool:
        assert {made.meta.region_name for made in pool.map(s3.client, [session] * 4)} == {"eu-west-1"}


@pytest.mark.parametrize(
    ("verb", "answered", "code", "status", "advice"),
    [
        ("read", 403, "AccessDenied", 403, "Without s3:ListBucket, S3 says the same of a missing key"),
        ("write", 403, "AccessDenied", 403, "s3:PutObject, and kms:GenerateDataKey"),
        ("read", 403, "403", 403, "s3:GetObject, and kms:Decrypt"),
        ("write", 403, "InvalidAccessKeyId", 403, ""),
        ("write", 403, "SignatureDoesNotMatch", 403, ""),
        ("read", 404, "NoSuchKey", 404, ""),
        ("read", 400, "ExpiredToken", 502, ""),
        ("write", 503, "SlowDown", 502, ""),
    ],
)
def test_refusal_is_explained(store, verb, answered, code, status, advice):
    operation = {"read": "get_object", "write": "put_object"}[verb]
    with Stubber(store) as stub:
        stub.add_client_error(operation, code, "S3's own words", answered)
        with pytest.raises(s3.TransferError) as caught, s3.explained(verb, "b", "k"):
            getattr(store, operation)(Bucket="b", Key="k")
    error = caught.value
    assert error.status == status
    assert str(error).startswith(f"Could not {verb} 's3://b/k' ({code}).")
    assert "S3's own words" in error.detail
    assert advice in str(error)
    assert advice in error.detail
    assert ("It takes" in str(error), "It takes" in error.detail) == (bool(advice),) * 2
    assert ("S3's own words" in str(error)) == (answered == 403)


def test_region_comes_from_aws_region_as_for_the_aws_cli(monkeypatch):
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    assert s3.client().meta.region_name == "eu-north-1"


def test_empty_key_names_no_object(store):
    with pytest.raises(s3.TransferError, match="names no object") as caught, s3.explained("read", BUCKET, ""):
        store.get_object(Bucket=BUCKET, Key="")
    assert caught.value.status == 400


def test_malformed_endpoint_is_explained(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "127.0.0.1:1")
    with pytest.raises(s3.TransferError, match="Invalid endpoint") as caught, s3.explained("read", "b", "k"):
        s3.client()
    assert caught.value.status == 502
