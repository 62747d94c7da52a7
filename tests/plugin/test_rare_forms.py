"""Forms of LyCORIS that the zoo lacks, each on one layer, against the weights merged by hand."""

import pytest
import torch
from safetensors.torch import save_file

from tests.support.zoo import lokr_layer

pytestmark = pytest.mark.tier("ci")


def before_and_after(worker, parameter, tensors, file):
    save_file(tensors, file)
    worker.check_as_gateway(file)
    worker.use()
    before = worker.weights()[parameter]
    worker.use((file, 1))
    return before, worker.weights()[parameter]


def test_tucker_convolution_with_a_magnitude_for_each_input(worker, tmp_path):
    image = worker("image")
    outputs, inputs, *kernel = image.pipeline.transformer.pos_embed.proj.weight.shape
    up, core, down = torch.randn(outputs, 3, 1, 1), torch.randn(3, 3, *kernel), torch.randn(3, inputs, 1, 1)
    magnitudes = torch.rand(1, inputs, 1, 1)
    own = {"lora_up.weight": up, "lora_mid.weight": core, "lora_down.weight": down, "dora_scale": magnitudes}
    tensors = {f"lycoris_pos_embed_proj.{end}": value for end, value in (own | {"alpha": torch.tensor(0.3)}).items()}
    base, result = before_and_after(image, "transformer.pos_embed.proj.weight", tensors, tmp_path / "a.safetensors")
    adapted = base + 0.1 * torch.einsum("oi,ijhw,jc->ochw", up.squeeze(), core, down.squeeze())
    torch.testing.assert_close(result, adapted * magnitudes / adapted.square().sum((0, 2, 3), keepdim=True).sqrt())


def test_last_modulation_has_its_halves_and_their_magnitudes_swapped(worker, tmp_path):
    klein = worker("klein")
    rows, columns = klein.pipeline.transformer.norm_out.linear.weight.shape
    (own, change), magnitudes = lokr_layer(rows, columns), torch.rand(rows, 1)
    layer = "diffusion_model.final_layer.adaLN_modulation.1"
    tensors = {f"{layer}.{end}": value for end, value in (own | {"dora_scale": magnitudes}).items()}
    base, result = before_and_after(klein, "transformer.norm_out.linear.weight", tensors, tmp_path / "a.safetensors")
    expected = torch.nn.functional.normalize(base.roll(rows // 2, 0) + change) * magnitudes
    torch.testing.assert_close(result, expected.roll(rows // 2, 0))


@pytest.mark.parametrize(("end", "parameter"), [("w_norm", "weight"), ("b_norm", "bias")])
def test_trained_norm(worker, tmp_path, end, parameter):
    tensors = {f"lycoris_blocks_0_norm2.{end}": (change := torch.randn(32))}
    name = f"transformer.blocks.0.norm2.{parameter}"
    base, result = before_and_after(worker("video"), name, tensors, tmp_path / "a.safetensors")
    torch.testing.assert_close(result, base + change)
