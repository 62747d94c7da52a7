import os

from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Tests and their children see none of the developer's own settings, and reach nothing beyond loopback.
for name in list(os.environ):
    if name.startswith(("OMNI_SM_", "SM_VLLM_", "SAGEMAKER_", "AWS_")) or name in ("HF_MODEL_ID", "VLLM_API_KEY"):
        del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_OFFLINE="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
)
