"""Checks whether the GPUs and their driver can run this build of torch."""

import subprocess
from collections.abc import Iterator

from omni_sm_serve.doctor.finding import Finding
from omni_sm_serve.doctor.installed import TorchBuild
from omni_sm_serve.engine.gpus import Gpu, visible_gpus

# These two tables are keyed by CUDA's major version.
_MIN_DRIVER = {12: 525, 13: 580}
_MIN_CAPABILITY = {13: 7.5}
_BFLOAT16_CAPABILITY = 8.0


def check_gpus(build: TorchBuild) -> Iterator[Finding]:
    if build.rocm:
        yield Finding("warn", "GPU", "AMD GPUs are not examined. Use amd-smi.")
        return
    try:
        gpus = visible_gpus()
        findings = [*(_gpu(gpu, build) for gpu in gpus), _driver(gpus[0].driver, build)]
    except FileNotFoundError:
        yield Finding("warn", "GPU", "none is visible, as in any image build. Without one, set OMNI_SM_CPU=true.")
    except subprocess.CalledProcessError as error:
        yield Finding("warn", "GPU", f"nvidia-smi failed: {' '.join((error.stdout + error.stderr).split())}")
    except (OSError, subprocess.TimeoutExpired, ValueError, IndexError) as error:
        yield Finding("warn", "GPU", f"nvidia-smi gave no usable answer: {error}")
    else:
        yield from findings


def _gpu(gpu: Gpu, build: TorchBuild) -> Finding:
    capability = gpu.capability
    subject, text = f"GPU {gpu.number}", f"{gpu.name}, {gpu.memory}, compute capability {capability}"
    if capability < (needed := _MIN_CAPABILITY.get(build.cuda_major or 0, 0)):
        return Finding("fail", subject, f"{text}, but CUDA {build.cuda} needs {needed} or more.")
    if capability < _BFLOAT16_CAPABILITY:
        return Finding("warn", subject, f"{text}. It has no bfloat16: set SM_VLLM_DTYPE=float16.")
    return Finding("ok", subject, text)


def _driver(version: str, build: TorchBuild) -> Finding:
    if int(version.partition(".")[0]) < (needed := _MIN_DRIVER.get(build.cuda_major or 0, 0)):
        # This only warns, as NVIDIA's forward-compatibility libraries can bridge the gap.
        advice = "On SageMaker, InferenceAmiVersion chooses the driver."
        return Finding("warn", "driver", f"{version}, but CUDA {build.cuda} needs {needed} or newer. {advice}")
    return Finding("ok", "driver", version)
