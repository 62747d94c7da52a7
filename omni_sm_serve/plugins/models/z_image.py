"""Gives an edit of Z-Image a size that the model can make."""

from typing import Any

from PIL import Image, ImageOps


def prepare_request(request: Any, pipeline: Any) -> None:
    """Crops the image to a multiple of the model's size. Without `size`, the engine asks for the image's own."""
    inputs = request.prompt.get("multi_modal_data") if isinstance(request.prompt, dict) else None
    if not inputs or not (image := inputs.get("image")):
        return
    settings, multiple = request.sampling_params, pipeline.vae_scale_factor * 2
    image = image[0] if isinstance(image, list) else image
    if isinstance(image, Image.Image):
        sides = (settings.width or image.width, settings.height or image.height)
        size = settings.width, settings.height = tuple(max(1, side // multiple) * multiple for side in sides)
        inputs["image"] = ImageOps.fit(image, size, Image.Resampling.LANCZOS)
