"""Defines the types with which a module in `models` describes its family."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Kind = Literal["speech", "chat", "image", "audio", "video"]
REMOTE_CODE = {"SM_VLLM_TRUST_REMOTE_CODE": "true"}

# Maps a layer's original name to the diffusers layers whose rows it stacks. "#" stands for a block's number.
LayerNames = dict[str, str]
QKV = "attn.to_q attn.to_k attn.to_v"
ADDED_QKV = "attn.add_q_proj attn.add_k_proj attn.add_v_proj"

# The parts in `plugins/speedups`. docs/tuning.md says what each does, and what it takes for granted.
Speedup = Literal[
    "denoiser graphs",
    "text encoder graphs",
    "remembered negative prompts",
    "unpadded text",
    "short audio decoding",
    "fused video decoder",
    "kept memory",
    "image bytes",
    "video bytes",
]
# These check by themselves whether they fit a model. Select any other only after reading its pipeline.
USUAL_SPEEDUPS: tuple[Speedup, ...] = ("denoiser graphs", "text encoder graphs", "remembered negative prompts")
# The engine's routes take these for every pipeline, and each reads only some.
SAMPLING_FIELDS = ("guidance_scale", "guidance_scale_2", "true_cfg_scale", "strength", "flow_shift", "boundary_ratio")
# The engine's DMD2 pipelines put their own values in the place of these.
FIXED_BY_DMD2 = ("negative_prompt", "guidance_scale", "guidance_scale_2", "true_cfg_scale")


@dataclass(frozen=True)
class Guidance:
    """Says when a pipeline reads the negative prompt: while the request's `field` is above `off_at`."""

    # What the field is if the request leaves it out.
    usual: float
    field: str = "guidance_scale"
    off_at: float = 1
    # Whether guidance stays off, whatever `field` is, unless the request has a negative prompt.
    needs_negative_prompt: bool = False


@dataclass(frozen=True)
class Traits:
    """Describes one diffusion pipeline. tests/plugin/test_abilities.py checks this against the pipeline's source."""

    # None if an input image is optional, or if that is not known.
    image_input: Literal["never", "needed"] | None = None
    # How many input images it reads, if it would drop further ones.
    most_images: int | None = None
    # False if it takes images, but would ignore a video.
    reads_video: bool = True
    # "crop" if it stretches an image to the result's size, and "resize" if the result gets the image's size instead.
    image_fit: Literal["crop", "resize"] | None = None
    # Set if it reads an edit's mask_image and reference_image: the largest result that it makes with a mask.
    max_masked_pixels: int | None = None
    uses_alpha: bool = False
    # Set where `read_pipeline` cannot tell it, as only the workers of a model with one stage are asked.
    size_multiple: int | None = None
    # Set for pipelines that vLLM-Omni 0.28 takes for image models, as its own table lacks some of them.
    makes_video: bool = False
    # The engine asks for one frame unless it is told more, so a pipeline's own default never applies.
    usual_frames: int | None = None
    # Whether it decides a video's length itself.
    chooses_length: bool = False
    guidance: Guidance | None = None
    # Fields that the engine's routes take, and that never reach this pipeline or that it never reads.
    unread_fields: tuple[str, ...] = ()
    # Set if it makes one image, whatever `n` is.
    outputs_at_once: Literal[1] | None = None
    # Why /v1/chat/completions cannot serve it, as a sentence for the caller.
    chat_obstacle: str | None = None
    # Whether requests for several outputs each can share a batch.
    batches_several_outputs: bool = True
    # The submodules that it calls in every step, if those are neither the ones that it names nor the usual ones.
    denoisers: tuple[str, ...] = ()
    speedups: tuple[Speedup, ...] = USUAL_SPEEDUPS


@dataclass(frozen=True)
class Streaming:
    """Holds settings for the connector between two stages, which are added to the deploy file that the engine ships."""

    # The name of that file.
    deploy_file: str
    settings: Mapping[str, Any]
    # What a user's own deploy file gives up if it lacks them, for the log.
    without_them: str


@dataclass(frozen=True)
class Preset:
    """Holds what `deploy` needs to serve one published model."""

    hub_id: str
    kind: Kind
    instance_type: str
    settings: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Family:
    """Holds everything that is known of a group of related models. Only `name` is required."""

    # The name of its module here, and in `plugins/models` if it has one there.
    name: str
    # The models of suites/models.yml, by their names there, which `deploy` and `package` take in place of a hub id.
    presets: Mapping[str, Preset] = field(default_factory=dict)

    # Diffusion pipelines, by their name in the engine or a pattern with `*`. The first match counts.
    pipelines: Mapping[str, Traits] = field(default_factory=dict)
    # The engine's name for each class that would otherwise match other traits. A worker goes by the class.
    engine_names: Mapping[str, str] = field(default_factory=dict)
    # Reads the fields of `Abilities` that depend on the checkpoint from a loaded pipeline. Its `unread_fields` are
    # added to those of the traits.
    read_pipeline: Callable[[Any], dict[str, Any]] = lambda pipeline: {}
    # The published sampling settings of each distilled checkpoint, by a regular expression for its name in lower case.
    distilled: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    # The names that layers had before diffusers renamed them, which kohya, musubi, ComfyUI and LightX2V use.
    # diffusers' own converters drop what they do not know. Names that diffusers kept need no entry.
    original_layer_names: tuple[LayerNames, ...] = ()
    # Layers that only some checkpoints have, and that an adapter works without, each with a layer that all have.
    optional_layers: LayerNames = field(default_factory=dict)
    # What people call the model in the names of its adapters. A `high` or `low` beside one of these names an expert.
    file_name_tags: tuple[str, ...] = ()
    # Layers that the engine renames, so that its own LoRA loader would leave them out in silence: a regular
    # expression that identifies an adapter for this family, and each diffusers name with the engine's.
    renamed_layers: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    # Patterns for the files in its published pipelines that repeat the components' weights for other programs.
    redundant_files: tuple[str, ...] = ()

    # Autoregressive models, by the `model_type` in their config.json.
    model_types: tuple[str, ...] = ()
    # Reads fields of `Abilities` from the Hugging Face configuration of the first stage.
    read_config: Callable[[Any], dict[str, Any]] = lambda config: {}
    streaming: Streaming | None = None
    # The room that a prompt must leave in the context.
    min_output_tokens: int = 1
    # For models that the engine recognises only by their folder's name: that name, and a test of the folder that
    # only such checkpoints pass. The first match counts.
    folder_names: Mapping[str, Callable[[Path], bool]] = field(default_factory=dict)

    # Misleading errors of the engine, as regular expressions, and what callers read instead.
    clearer_errors: Mapping[str, str] = field(default_factory=dict)
    # Parts of the engine's errors for speech that has ended at its limit of tokens. Every stage has run then.
    token_limit_errors: tuple[str, ...] = ()


def sampling_fields_but(*read: str) -> tuple[str, ...]:
    """Returns the sampling fields that a pipeline leaves unread, given those that it reads."""
    return tuple(name for name in SAMPLING_FIELDS if name not in read)


def has_files(*names: str) -> Callable[[Path], bool]:
    return lambda folder: all(os.path.isfile(folder / name) for name in names)


def nested(original: str, own: str, layers: LayerNames) -> LayerNames:
    """Puts layers inside a block, given the block's original prefix and its prefix in diffusers."""
    return {original + name: " ".join(own + part for part in parts.split()) for name, parts in layers.items()}


def size_of_packed_latents(pipeline: Any) -> dict[str, Any]:
    """Reads the size rule of a pipeline that packs its latents two by two."""
    return {"size_multiple": pipeline.vae_scale_factor * 2} if hasattr(pipeline, "vae_scale_factor") else {}
