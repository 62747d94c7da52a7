"""Decodes Qwen3-TTS's codes to sound chunk by chunk, computing each frame once.

The engine decodes 12 earlier frames again with every chunk, and runs the transformer over 72, so a small chunk costs
several times its share. It also batches only requests that are at the same point of their replies. Here each request
keeps what its layers need of the past: the last inputs of each convolution, and the keys and values of the attention
window. The result is that of decoding the whole reply at once.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

# A call is padded to one of these shapes, each of which has a CUDA graph.
_FRAMES = (2, 4, 8, 16, 25)
_BATCHES = (1, 2, 4, 8, 16)
# Activations take about 4 MB for each frame of a call.
_MOST_FRAMES_A_CALL = 256
_SHAPES = [(batch, frames) for batch in _BATCHES for frames in _FRAMES if batch * frames <= _MOST_FRAMES_A_CALL]

# Takes a call that reads and writes only tensors that stay in place, and returns a faster way to make it.
Capture = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]


@dataclass
class Stream:
    """Holds what the codec remembers of one request."""

    memory: Tensor
    frames_done: int = 0


class StreamingCodec:
    """Runs a decoder's layers with the past of each request put in front of their inputs. It changes that decoder."""

    def __init__(self, decoder: Any, capture: Capture) -> None:
        self._decoder = decoder
        self._samples_a_frame = int(decoder.total_upsample)
        self._window = decoder.config.sliding_window - 1
        convolutions = {layer: size for layer in decoder.modules() if (size := _past_inputs_of(layer))}
        for causal in decoder.modules():  # each convolution is inside a module that pads with zeros
            if isinstance(layer := getattr(causal, "conv", None), nn.Conv1d | nn.ConvTranspose1d):
                causal.forward = functools.partial(self._convolve, layer) if layer in convolutions else layer
        attention = [layer.self_attn for layer in decoder.pre_transformer.layers]
        heads = decoder.config.num_key_value_heads
        shapes: dict[object, tuple[int, ...]] = {
            layer: (layer.in_channels, size) for layer, size in convolutions.items()
        }
        shapes |= {(own.layer_idx, kind): (heads, self._window, own.head_dim) for own in attention for kind in "kv"}
        sizes = [math.prod(shape) for shape in shapes.values()]
        # The inputs of every call: each row's memory, codes, number of earlier frames and number of real frames.
        self._memory = decoder.pre_conv.conv.weight.new_zeros(max(_BATCHES), sum(sizes))
        parts = zip(shapes.items(), self._memory.split(sizes, dim=1), strict=True)
        self._past = {key: part.unflatten(1, shape) for (key, shape), part in parts}
        self._codes = self._memory.new_zeros(max(_BATCHES), decoder.config.num_quantizers, max(_FRAMES)).long()
        self._progress = self._codes.new_zeros(max(_BATCHES), 2)
        self._frames = 0
        self._offsets: dict[tuple[int, int], Tensor] = {}
        # The largest first, so that the others reuse its memory.
        self._calls = {
            shape: capture(functools.partial(self._forward, *shape))
            for shape in sorted(_SHAPES, key=math.prod, reverse=True)
        }

    def new_stream(self) -> Stream:
        return Stream(torch.zeros_like(self._memory[0]))

    def decode(self, chunks: list[Tensor], streams: list[Stream]) -> list[Tensor]:
        """Returns the samples for each stream's next codes, which have the shape (codebooks, frames)."""
        pieces = [chunk.split(max(_FRAMES), dim=1) for chunk in chunks]
        sounds: list[list[Tensor]] = [[] for _ in chunks]
        for turn in range(max(map(len, pieces))):
            lengths = {row: own[turn].shape[1] for row, own in enumerate(pieces) if turn < len(own)}
            for rows in _batches(lengths):
                decoded = self._decode_batch([pieces[row][turn] for row in rows], [streams[row] for row in rows])
                for row, sound in zip(rows, decoded, strict=True):
                    sounds[row].append(sound)
        return [torch.cat(own) if len(own) > 1 else own[0] for own in sounds]

    def _decode_batch(self, chunks: list[Tensor], streams: list[Stream]) -> list[Tensor]:
        count, lengths = len(chunks), [chunk.shape[1] for chunk in chunks]
        progress = [(stream.frames_done, length) for stream, length in zip(streams, lengths, strict=True)]
        # Rows past `count` keep older values. Their results are dropped, and their lengths must only be in range.
        self._progress.copy_(torch.tensor(progress + [(0, 0)] * (max(_BATCHES) - count)), non_blocking=True)
        torch.stack([stream.memory for stream in streams], out=self._memory[:count])
        for row, chunk in enumerate(chunks):
            self._codes[row, :, : lengths[row]] = chunk
        sound = self._calls[_round_up(count, _BATCHES), _round_up(max(lengths), _FRAMES)]()[:count].clone()
        for row, stream in enumerate(streams):
            stream.memory.copy_(self._memory[row])
            stream.frames_done += lengths[row]
        return [sound[row, 0, : length * self._samples_a_frame] for row, length in enumerate(lengths)]

    def _forward(self, batch: int, frames: int) -> Tensor:
        decoder, self._frames, self._offsets = self._decoder, frames, {}
        hidden = decoder.pre_conv(decoder.quantizer.decode(self._codes[:batch, :, :frames]).to(self._memory.dtype))
        hidden = self._transform(hidden.transpose(1, 2)).transpose(1, 2)
        for block in (*(block for blocks in decoder.upsample for block in blocks), *decoder.decoder):
            hidden = block(hidden)
        return hidden.clamp(min=-1, max=1)

    def _transform(self, hidden: Tensor) -> Tensor:
        """Runs the transformer, in which each frame attends to itself and to the window before it."""
        steps = torch.arange(-self._window, self._frames, device=hidden.device)
        keys_at = self._progress[: len(hidden), :1] + steps
        queries_at = keys_at[:, self._window :]
        distance = queries_at[:, :, None] - keys_at[:, None, :]
        is_seen = (distance >= 0) & (distance <= self._window) & (keys_at[:, None, :] >= 0)
        mask = torch.where(is_seen, 0.0, -math.inf).to(hidden.dtype)
        return self._decoder.pre_transformer(
            inputs_embeds=hidden,
            attention_mask={"sliding_attention": mask[:, None]},
            position_ids=queries_at,
            cache_position=steps[self._window :],
            past_key_values=self,
            use_cache=False,
        ).last_hidden_state

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: object) -> tuple[Tensor, Tensor]:
        """Returns a layer's keys and values with the earlier ones. Attention calls this, as on any of its caches."""
        return self._after_past((layer, "k"), keys), self._after_past((layer, "v"), values)

    def _convolve(self, layer: Any, new: Tensor) -> Tensor:
        output: Tensor = layer(self._after_past(layer, new))
        if isinstance(layer, nn.Conv1d):
            return output
        overlap = layer.kernel_size[0] - layer.stride[0]  # with the last chunk at the start, and the next at the end
        return output[:, :, overlap:-overlap]

    def _after_past(self, key: object, new: Tensor) -> Tensor:
        """Returns the remembered steps and the new ones, on axis 2, and remembers the last that are no padding."""
        past = self._past[key][: len(new)]
        joined = torch.cat([past, new], dim=2)
        size, steps_a_frame = past.shape[2], new.shape[2] // self._frames
        if (size, steps_a_frame) not in self._offsets:
            start = self._progress[: len(new), 1:] * steps_a_frame
            self._offsets[size, steps_a_frame] = start + torch.arange(size, device=new.device)
        index = self._offsets[size, steps_a_frame].view(len(new), 1, size, *[1] * (past.ndim - 3))
        torch.gather(joined, 2, index.expand_as(past), out=past)
        return joined


def _past_inputs_of(layer: Any) -> int:
    """Returns how many earlier inputs a causal convolution reads, and 0 for any other layer."""
    if isinstance(layer, nn.ConvTranspose1d):
        return int(layer.kernel_size[0] // layer.stride[0] - 1)
    return int((layer.kernel_size[0] - 1) * layer.dilation[0]) if isinstance(layer, nn.Conv1d) else 0


def _round_up(number: int, sizes: tuple[int, ...]) -> int:
    return next(size for size in sizes if size >= number)


def _batches(lengths: dict[int, int]) -> Iterator[list[int]]:
    """Groups rows into calls, the shortest first. A call has a fixed cost, so small ones merge despite the padding."""
    rows: list[int] = []
    for row in sorted(lengths, key=lengths.__getitem__):
        frames = _round_up(lengths[row], _FRAMES)
        padding = sum(frames - _round_up(lengths[other], _FRAMES) for other in rows)
        fits = len(rows) < max(_BATCHES) and (_round_up(len(rows) + 1, _BATCHES), frames) in _SHAPES
        if rows and (not fits or padding > max(_FRAMES)):
            yield rows
            rows = []
        rows.append(row)
    yield rows
