"""Lists every feature that patches the engine, and installs those that are switched on and fit it.

No version is compared, so an engine that we have never seen gets each feature whose targets match. Features are applied
in the order of `features()`, so where two wrap one function, the later one is the outer one and is called first:

    DiffusionWorker.__init__             speed-ups, then cancellation
    AsyncOmni.generate                   progress, then request checks
    OmniEngineArgs.create_engine_config  streaming settings, then named adapters
"""

import os
import pkgutil
import sys
from collections.abc import Iterable, Iterator

from omni_sm_serve import models, plugin_api
from omni_sm_serve.logs import configure_logging, log
from omni_sm_serve.plugin_api import CPU_SWITCH, GRAPHS_SWITCH, STAGES_SWITCH, SWITCH, FeatureStatus
from omni_sm_serve.plugins.cpu import tiny_sizes
from omni_sm_serve.plugins.feature import Feature, MismatchError, Patch, mentions
from omni_sm_serve.plugins.lora import features as lora
from omni_sm_serve.plugins.lora.recompile_limit import raise_recompile_limit
from omni_sm_serve.plugins.models import features_of
from omni_sm_serve.settings import switched_on

_OURS = "omni_sm_serve.plugins"
_API = "vllm_omni.entrypoints.openai.api_server"
_CLIENT = "vllm_omni.entrypoints.async_omni:AsyncOmni"
_STAGE = "vllm_omni.diffusion.diffusion_engine:DiffusionEngine"
_WORKER = "vllm_omni.diffusion.worker.diffusion_worker:DiffusionWorker"
_DIFFUSION_CONFIG = "vllm_omni.diffusion.data:OmniDiffusionConfig"
_CREATE_CONFIG = "vllm_omni.engine.arg_utils:OmniEngineArgs.create_engine_config"

_CPU = Feature(
    "CPU platform",
    CPU_SWITCH,
    set_up=f"{_OURS}.cpu.diffusion:switch_triton_off",
    patches=(
        Patch(
            "vllm_omni.diffusion.attention.backends.sdpa:SDPAImpl.forward",
            "(self, query, key, value, ...)",
            f"{_OURS}.cpu.diffusion:attend_as_on_cuda",
            "The engine's attention refuses a platform that it does not know, but its CUDA path is plain PyTorch.",
        ),
        Patch(
            "vllm_omni.diffusion.worker.diffusion_worker:WorkerProc._async_output_loop",
            "(self)",
            f"{_OURS}.cpu.diffusion:return_results_without_a_stream",
            "A worker in its own process, as under tensor parallelism, copies its results on a second CUDA stream.",
        ),
        Patch(
            "vllm.v1.worker.block_table:BlockTable.compute_slot_mapping",
            "(self, num_reqs, query_start_loc, positions)",
            f"{_OURS}.cpu.attention:map_slots",
            "vLLM's stand-in for this kernel on a CPU is compiled code that its CUDA wheel lacks.",
        ),
    ),
)
_FUSING = Feature(
    plugin_api.FUSING,
    SWITCH,
    patches=(
        Patch(
            "vllm_omni.diffusion.model_loader.diffusers_loader:DiffusersPipelineLoader.get_all_weights",
            "(self, model, ...)",
            f"{_OURS}.lora.worker:note_shapes",
            "Adapters name the checkpoint's tensors, of which the engine keeps no record.",
        ),
        Patch(
            f"{_WORKER}.init_lora_manager",
            "(self)",
            f"{_OURS}.lora.worker:choose_manager",
            "The engine's manager reads one format, skips layers in silence, and slows every step.",
        ),
    ),
    uses=(
        (_DIFFUSION_CONFIG, "lora_path lora_scale lora_backend max_cpu_loras parallel_config"),
        ("vllm_omni.diffusion.worker.diffusion_model_runner:DiffusionModelRunner", "pipeline prompt_embed_cache"),
        (
            "vllm_omni.diffusion.lora.manager:DiffusionLoRAManager",
            "_load_adapter _replace_layers_with_lora _lora_modules _resident_lora_device",
        ),
    ),
    check=lambda: pkgutil.resolve_name(f"{_OURS}.lora.worker:check_manager")(),
)
_REQUEST_CHECKS = Feature(
    plugin_api.REQUEST_CHECKS,
    STAGES_SWITCH,
    guards=plugin_api.AUTOREGRESSIVE,
    in_api_only=True,
    patches=(
        Patch(
            f"{_CLIENT}.generate",
            "async (self, prompt, ..., sampling_params_list)",
            f"{_OURS}.autoregressive.requests:check_request",
            "An exception in an autoregressive worker ends its stage for all callers.",
        ),
    ),
    uses=((_CLIENT, "engine model_config"),),
)
_NAMED_ADAPTERS = Feature(
    "named adapters",
    STAGES_SWITCH,
    guards=plugin_api.WITH_NAMED_ADAPTERS,
    patches=(
        Patch(
            _CREATE_CONFIG,
            "(self, ...)",
            f"{_OURS}.autoregressive.adapters:enable_only_where_supported",
            "The engine gives --enable-lora to every stage, and one without LoRA support does not start.",
        ),
        Patch(
            "vllm.v1.worker.lora_model_runner_mixin:LoRAModelRunnerMixin.add_lora",
            "(self, lora_request)",
            f"{_OURS}.autoregressive.adapters:add_whole",
            "vLLM skips in silence a layer that the model lacks.",
        ),
        Patch(
            f"{_CLIENT}.add_lora",
            "async (self, lora_request)",
            f"{_OURS}.autoregressive.adapters:add_or_raise",
            "The engine reports success for an adapter that its stage has refused, and the stage dies of it.",
        ),
    ),
    uses=(("vllm.lora.worker_manager:WorkerLoRAManager", "_load_adapter _adapter_manager"),),
)
_STREAM_ABORTS = Feature(
    "stream aborts",
    STAGES_SWITCH,
    in_api_only=True,
    patches=(
        Patch(
            "vllm_omni.engine.async_omni_engine:AsyncOmniEngine.abort_async",
            "async (self, ...)",
            f"{_OURS}.autoregressive.requests:shield_abort",
            "When a stream's caller leaves, the abort is cancelled before it is sent, and the request runs on.",
            is_needed=lambda: not mentions(f"{_CLIENT}.generate", "shield=True"),
        ),
    ),
)
_STREAMING_SETTINGS = Feature(
    "streaming settings",
    STAGES_SWITCH,
    patches=(
        Patch(
            "vllm_omni.config.stage_config:resolve_deploy_yaml",
            "(path)",
            f"{_OURS}.autoregressive.deploy_files:add_our_settings",
            "With the chunk sizes of the engine's own deploy files, a player runs dry.",
        ),
        Patch(
            _CREATE_CONFIG,
            "(self, ...)",
            f"{_OURS}.autoregressive.deploy_files:log_missing_settings",
            "A user's own deploy file is left as it is, so the log must say what it gives up.",
        ),
    ),
)
_CANCELLATION = Feature(
    plugin_api.CANCELLATION,
    STAGES_SWITCH,
    set_up=f"{_OURS}.diffusion.status_files:set_up",
    patches=(
        Patch(
            f"{_STAGE}.__init__",
            "(self, ...)",
            f"{_OURS}.diffusion.engine:wrap_execution",
            "A stage tells nobody what it renders, and one bad request fails its whole batch.",
        ),
        Patch(
            f"{_STAGE}.abort",
            "(self, request_id)",
            f"{_OURS}.diffusion.engine:abort_and_mark",
            "An abort reaches the workers only after the render is over.",
        ),
        Patch(
            f"{_WORKER}.__init__",
            "(self, ...)",
            f"{_OURS}.diffusion.worker:watch_renders",
            "Most pipelines report no steps, and cannot be stopped between two.",
        ),
    ),
    uses=(
        (_STAGE, "execute_fn pre_process_func step_execution abort_queue supports_request_batch dp_concurrent"),
        ("vllm_omni.diffusion.executor.abstract:DiffusionExecutor", "execute_request"),
        ("vllm_omni.diffusion.sched.interface:DiffusionSchedulerOutput", "scheduled_request_ids scheduled_new_reqs"),
        ("vllm_omni.diffusion.data:DiffusionOutput", "aborted from_exception"),
    ),
)
_PROGRESS = Feature(
    "progress and stalls",
    STAGES_SWITCH,
    needs=(plugin_api.CANCELLATION,),
    in_api_only=True,
    patches=(
        Patch(
            f"{_CLIENT}.generate",
            "async (self, ..., request_id)",
            f"{_OURS}.diffusion.api:report_progress",
            "A video job's progress stays at 0 until it is done, and nothing bounds its time.",
        ),
        Patch(
            f"{_CLIENT}.check_health",
            "async (self)",
            f"{_OURS}.diffusion.api:check_for_stalls",
            "The engine is healthy by its own account while a render hangs.",
        ),
    ),
    uses=(
        ("vllm_omni.entrypoints.openai.stores:VIDEO_STORE", "update_fields"),
        ("vllm_omni.entrypoints.openai.protocol.videos:VideoGenerationStatus", "IN_PROGRESS"),
    ),
)
_VOICE_ERRORS = Feature(
    "voice errors",
    STAGES_SWITCH,
    in_api_only=True,
    patches=(
        Patch(
            f"{_API}:base",
            "(request)",
            f"{_OURS}.diffusion.api:find_error_builder",
            "The voice routes build their refusals with an object that a diffusion model lacks, so each is a 500.",
            is_needed=lambda: mentions(_API, "base(raw_request)"),
        ),
    ),
)
_CHAT_SEEDS = Feature(
    "chat seeds",
    STAGES_SWITCH,
    in_api_only=True,
    patches=(
        Patch(
            "vllm_omni.entrypoints.openai.serving_chat:OmniOpenAIServingChat._build_sampling_params_list_from_request",
            "(self, request)",
            f"{_OURS}.diffusion.api:seed_diffusion_stages",
            "A chat's seed reaches only the language model, so a diffusion stage after it always draws the same.",
        ),
    ),
)
_LOOPBACK_PORTS = Feature(
    "loopback ports",
    STAGES_SWITCH,
    guards=plugin_api.ALL_MODELS,
    patches=(
        Patch(
            "torch.distributed.rendezvous:_create_c10d_store",
            "(hostname, port, rank, world_size, timeout, ...)",
            f"{_OURS}.ports:meet_on_loopback",
            "The store through which workers meet takes anyone's commands, and listens on every interface.",
        ),
    ),
)
_LARGE_PARTS = Feature(
    plugin_api.LARGE_PARTS,
    STAGES_SWITCH,
    in_api_only=True,
    patches=(
        Patch(
            "starlette.requests:Request._get_form",
            "async (self, ..., max_part_size)",
            f"{_OURS}.forms:read_large_parts",
            "A text part holds 1 MiB, which is too little for the references that the gateway fetches.",
        ),
    ),
)
_REQUEST_IDS = Feature(
    "request ids",
    STAGES_SWITCH,
    in_api_only=True,
    set_up=f"{_OURS}.request_ids:tag_records",
    patches=(
        Patch(
            f"{_CLIENT}._get_unique_request_id",
            "(external_request_id)",
            f"{_OURS}.request_ids:extend_id",
            "The stages name a request by a random id, which is in no line of the gateway's.",
        ),
        Patch(
            f"{_CLIENT}._final_output_handler",
            "(self)",
            f"{_OURS}.request_ids:start_without_id",
            "The first request starts the task that serves all, whose lines would have that request's id for good.",
        ),
    ),
)
_SPEEDUPS = Feature(
    "speed-ups",
    GRAPHS_SWITCH,
    patches=(
        Patch(
            f"{_WORKER}.__init__",
            "(self, ...)",
            f"{_OURS}.speedups.worker:add_speedups",
            "The engine launches every kernel from Python, and computes much that it then throws away.",
        ),
    ),
    uses=(
        (_DIFFUSION_CONFIG, "diffusion_compile_granularity distributed_executor_backend output_type"),
        (_DIFFUSION_CONFIG, "custom_pipeline_args diffusion_load_format enforce_eager step_execution"),
        ("diffusers.models.autoencoders.autoencoder_kl_wan:WanCausalConv3d", "_padding"),
        ("vllm_omni.diffusion.attention.layer:Attention", "attn_backend"),
    ),
)
_OF_ALL_MODELS = (
    *tiny_sizes.FEATURES,
    *(_CPU, _FUSING, _REQUEST_CHECKS, _NAMED_ADAPTERS, _STREAM_ABORTS, _STREAMING_SETTINGS),
    *(_CANCELLATION, _PROGRESS, _VOICE_ERRORS, _CHAT_SEEDS, _LOOPBACK_PORTS, _LARGE_PARTS, _REQUEST_IDS, _SPEEDUPS),
    *lora.FEATURES,
)


def features() -> list[Feature]:
    """Returns the features of all models, followed by those that each family declares in `plugins/models`."""
    return [*_OF_ALL_MODELS, *(feature for family in models.families() for feature in features_of(family.name))]


def install() -> None:
    """Patches this process. It is the entry point that every engine process calls, so without a setting it is inert."""
    switches = {name for name in (CPU_SWITCH, SWITCH, STAGES_SWITCH) if switched_on(name)}
    if os.environ.get(GRAPHS_SWITCH, "").strip().lower() == "auto":
        switches.add(GRAPHS_SWITCH)
    if not switches:
        return
    configure_logging()
    is_api = _API in sys.modules
    wanted = [feature for feature in features() if feature.switch in switches and (is_api or not feature.in_api_only)]
    for feature, patches, status in list(examine(wanted)):  # all are checked before the first is applied
        plugin_api.statuses[feature.name] = status
        if status.obstacle:
            log.warning("The feature %r is off, because %s.", feature.name, status.obstacle)
            if feature is _FUSING:
                raise_recompile_limit()
            continue
        if feature.set_up:
            pkgutil.resolve_name(feature.set_up)()
        for patch in patches:
            patch.apply()


def examine(wanted: Iterable[Feature]) -> Iterator[tuple[Feature, list[Patch], FeatureStatus]]:
    """Yields each feature with the patches to apply and its status, and changes nothing."""
    working: set[str] = set()
    for feature in wanted:
        try:
            if missing := [name for name in feature.needs if name not in working]:
                raise MismatchError(f"it builds on {missing[0]!r}, which is off")
            patches = feature.needed_patches()
        except MismatchError as mismatch:
            yield feature, [], FeatureStatus(feature.name, feature.switch, feature.guards, obstacle=str(mismatch))
        else:
            working.add(feature.name)
            is_needed = bool(patches) or not feature.patches
            yield feature, patches, FeatureStatus(feature.name, feature.switch, feature.guards, is_needed=is_needed)
