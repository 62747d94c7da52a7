"""Writes a notice into every image, and lets out no video, which it cannot mark. Use it as OMNI_SM_HOOKS."""

import io

from PIL import Image, ImageDraw

from omni_sm_serve.hooks import Media, Refusal, Request


def after(media: Media, request: Request) -> bytes | None:
    if media.content_type.startswith("video/"):
        raise Refusal("This endpoint makes only images.")
    if not media.content_type.startswith("image/"):
        return None
    image = Image.open(io.BytesIO(media.data))
    notice = f"Made with AI for {request.tenant}" if request.tenant else "Made with AI"
    size = max(8, image.height // 32)
    ImageDraw.Draw(image).text(
        (4, image.height - size - 4), notice, "white", font_size=size, stroke_width=1, stroke_fill="black"
    )
    image.save(marked := io.BytesIO(), image.format, quality=95)
    return marked.getvalue()
