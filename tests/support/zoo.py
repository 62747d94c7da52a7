"""Adapters for the tiny models as real tools save them, each with its exact change. Needs the engine's environment.

The peft-* and diffusers-* cases are written by those libraries. The others are written here, in the other tools'
layouts. A change is in float32, under COMPONENT.PARAMETER with diffusers' names.
"""

import copy
import json
import re
import shutil
import sys
import zlib
from pathlib import Path

import diffusers
import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

RANK = 4
QKV = ["to_q", "to_k", "to_v"]
JOINT = [f"attn.{name}" for name in (*QKV, "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")]
FEED_FORWARD = ["ff.net.0.proj", "ff.net.2", "ff_context.net.0.proj", "ff_context.net.2"]
USUAL = {
    "image": JOINT,
    "edit": JOINT + FEED_FORWARD,
    "klein": [*JOINT, "to_qkv_mlp_proj", "linear_in", "linear_out"],
    "video": [*QKV, "to_out.0"],
}
# Layers that keep their names in the engine, so that a case can test something other than names.
EASY = {"image": QKV, "edit": ["proj_mlp", "to_add_out"], "klein": QKV, "video": QKV}
CLIP = ["q_proj", "k_proj", "v_proj", "out_proj"]


def merge(model_dir, out, scaled_changes):
    """Copies the model to `out`, and adds each (file of a change, scale) to its weights."""
    shutil.copytree(model_dir, out, ignore=shutil.ignore_patterns("adapters", "uploads"), dirs_exist_ok=True)
    for change_file, scale in scaled_changes:
        change = load_file(change_file)
        for component in {key.partition(".")[0] for key in change}:
            (file,) = Path(out, component).glob("*.safetensors")
            weights = {key: value.clone() for key, value in load_file(file).items()}
            for key, value in change.items():
                if key.startswith(f"{component}."):
                    name = key.partition(".")[2]
                    weights[name if name in weights else f"text_model.{name}"] += scale * value
            save_file(weights, file, {"format": "pt"})


def kohya(name):
    return "lora_unet_" + name.replace(".", "_")


def stream_names(original, index, side, modulation):
    """One half of a two-stream block: the original layer, and the diffusers layers that it stacks."""
    image = side == "image"
    layers = [
        [f"attn.{name}" for name in (QKV if image else ("add_q_proj", "add_k_proj", "add_v_proj"))],
        ["attn.to_out.0" if image else "attn.to_add_out"],
        ["ff.net.0.proj" if image else "ff_context.net.0.proj"],
        ["ff.net.2" if image else "ff_context.net.2"],
        ["norm1.linear" if image else "norm1_context.linear"],
    ]
    pairs = list(zip(original, layers, strict=True))[: 5 if modulation else 4]
    return {name: [f"transformer_blocks.{index}.{part}" for part in parts] for name, parts in pairs}


def original_names(kind, transformer):
    names = {}
    if kind == "image":
        for index in range(len(transformer.transformer_blocks)):
            for side, half in (("image", "x_block"), ("text", "context_block")):
                parts = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2", "adaLN_modulation.1")
                names |= stream_names([f"joint_blocks.{index}.{half}.{part}" for part in parts], index, side, False)
    elif kind == "edit":
        for index in range(len(transformer.transformer_blocks)):
            for side, half in (("image", "img"), ("text", "txt")):
                parts = ("attn.qkv", "attn.proj", "mlp.0", "mlp.2", "mod.lin")
                names |= stream_names([f"double_blocks.{index}.{half}_{part}" for part in parts], index, side, True)
        for index in range(len(transformer.single_transformer_blocks)):
            old, new = f"single_blocks.{index}", f"single_transformer_blocks.{index}"
            names[f"{old}.linear1"] = [*(f"{new}.attn.{name}" for name in QKV), f"{new}.proj_mlp"]
            names[f"{old}.linear2"] = [f"{new}.proj_out"]
            names[f"{old}.modulation.lin"] = [f"{new}.norm.linear"]
    elif kind == "klein":
        for side, half, feed_forward in (("image", "img", "ff"), ("text", "txt", "ff_context")):
            old, new = f"double_blocks.0.{half}", "transformer_blocks.0"
            names |= stream_names([f"{old}_{part}" for part in ("attn.qkv", "attn.proj", *"abc")], 0, side, False)
            names[f"{old}_mlp.0"] = [f"{new}.{feed_forward}.linear_in"]
            names[f"{old}_mlp.2"] = [f"{new}.{feed_forward}.linear_out"]
            names[f"double_stream_modulation_{half}.lin"] = [f"double_stream_modulation_{half}.linear"]
        names["single_blocks.0.linear1"] = ["single_transformer_blocks.0.attn.to_qkv_mlp_proj"]
        names["single_blocks.0.linear2"] = ["single_transformer_blocks.0.attn.to_out"]
    else:
        for block in (f"blocks.{index}" for index in range(len(transformer.blocks))):
            for old, new in (("self_attn", "attn1"), ("cross_attn", "attn2")):
                for letter, name in zip("qkvo", (*QKV, "to_out.0"), strict=True):
                    names[f"{block}.{old}.{letter}"] = [f"{block}.{new}.{name}"]
            names[f"{block}.ffn.0"] = [f"{block}.ffn.net.0.proj"]
            names[f"{block}.ffn.2"] = [f"{block}.ffn.net.2"]
    present = dict(transformer.named_modules())
    return {name: parts for name, parts in names.items() if all(part in present for part in parts)}


class Maker:
    """Writes OUT/adapters/CASE or CASE.safetensors, and OUT/changes/CASE.safetensors."""

    def __init__(self, kind, model_dir, out):
        self.kind, self.name, self.model_dir, self.out = kind, out.name, model_dir, out
        index = json.loads((model_dir / "model_index.json").read_text())
        self.pipeline = getattr(diffusers, index["_class_name"])
        self.transformer = getattr(diffusers, index["transformer"][1]).from_pretrained(f"{model_dir}/transformer")
        self.index = index
        for folder in ("adapters", "changes"):
            (self.out / folder).mkdir(parents=True, exist_ok=True)

    def begin(self, case):
        torch.manual_seed(zlib.crc32(f"{self.name}/{case}".encode()))
        return self.out / "adapters" / case

    def record(self, case, delta):
        file = self.out / "changes" / f"{case}.safetensors"
        save_file({key: value.detach().float().contiguous().clone() for key, value in delta.items()}, file)

    def trained(self, module, component, targets, dtype=torch.float32, **config):
        """Returns a PEFT model with random adapter weights, their tensors as saved, and the delta."""
        config = peft.LoraConfig(**{"r": RANK, "lora_alpha": RANK, "target_modules": targets} | config)
        model = peft.get_peft_model(copy.deepcopy(module), config)
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                if ".lora_A." in name or ".lora_B." in name:
                    parameter.copy_((torch.randn_like(parameter) * 0.2).to(dtype))
        before, after = module.state_dict(), copy.deepcopy(model).merge_and_unload().state_dict()
        delta = {f"{component}.{key}": after[key] - old for key, old in before.items() if not after[key].equal(old)}
        model.to(dtype)
        tensors = peft.get_peft_model_state_dict(model)
        return model, {key.removeprefix("base_model.model."): value for key, value in tensors.items()}, delta

    def peft(self, case, targets, pickled=False, **config):
        path = self.begin(case)
        model, _, delta = self.trained(self.transformer, "transformer", targets, **config)
        model.save_pretrained(path, safe_serialization=not pickled)
        self.record(case, delta)

    def diffusers(self, case, targets, metadata=True, clip=False, bare=False, **config):
        path = self.begin(case)
        model, tensors, delta = self.trained(self.transformer, "transformer", targets, **config)
        arguments = {"transformer_lora_layers": tensors}
        if metadata:
            arguments["transformer_lora_adapter_metadata"] = model.peft_config["default"].to_dict()
        if clip:
            _, arguments["text_encoder_lora_layers"], more = self.trained(self.encoder(), "text_encoder", CLIP)
            delta |= more
        if bare:
            path = path.with_suffix(".safetensors")
            self.pipeline.save_lora_weights(path.parent, weight_name=path.name, **arguments)
        else:
            self.pipeline.save_lora_weights(path, **arguments)
        self.record(case, delta)

    def renamed(self, case, source, targets):
        """What people do by hand: diffusers' file under PEFT's name, with a config beside it."""
        path = self.begin(case)
        path.mkdir(exist_ok=True)
        shutil.copy(path.with_name(source) / "pytorch_lora_weights.safetensors", path / "adapter_model.safetensors")
        (path / "adapter_config.json").write_text(
            json.dumps({"r": RANK, "lora_alpha": RANK, "target_modules": targets})
        )
        self.record(case, load_file(self.out / "changes" / f"{source}.safetensors"))

    def drawn(self, names, key_of, ends, alpha, dtype, component="transformer"):
        """Tensors in another tool's layout, and their delta. With `alpha`, each layer has its own alpha and rank."""
        tensors, delta = {}, {}
        for place, (name, parts) in enumerate(names.items()):
            shapes = [self.transformer.get_submodule(part).weight.shape for part in parts]
            rank = RANK * (1 + place % 2) if alpha else RANK
            down = (torch.randn(rank, shapes[0][1]) * 0.2).to(dtype)
            up = (torch.randn(sum(shape[0] for shape in shapes), rank) * 0.2).to(dtype)
            key, strength = key_of(name), 1.0
            tensors |= {f"{key}.{ends[0]}.weight": down, f"{key}.{ends[1]}.weight": up}
            if alpha:
                tensors[f"{key}.alpha"] = torch.tensor(2.0 ** (1 + place % 3), dtype=dtype)
                strength = tensors[f"{key}.alpha"].item() / rank
            rows = (strength * up.float() @ down.float()).split([shape[0] for shape in shapes])
            delta |= {f"{component}.{part}.weight": value for part, value in zip(parts, rows, strict=True)}
        return tensors, delta

    def foreign(self, case, names, key_of, ends=("lora_down", "lora_up"), alpha=True, dtype=torch.float16, extra=None):
        path = self.begin(case)
        tensors, delta = self.drawn(names, key_of, ends, alpha, dtype)
        for key, parameter in (extra or {}).items():
            tensors[key] = (torch.randn_like(self.transformer.get_parameter(parameter)) * 0.2).to(dtype)
            delta[f"transformer.{parameter}"] = tensors[key]
        path.mkdir(exist_ok=True)
        save_file(tensors, path / f"{case}.safetensors")
        self.record(case, delta)

    def encoder(self):
        return getattr(transformers, self.index["text_encoder"][1]).from_pretrained(self.model_dir / "text_encoder")

    def kohya_with_clip(self):
        path = self.begin("kohya-clip").with_suffix(".safetensors")
        names, ends = original_names(self.kind, self.transformer), ("lora_down", "lora_up")
        tensors, delta = self.drawn(names, kohya, ends, True, torch.float16)
        _, trained, more = self.trained(self.encoder(), "text_encoder", CLIP)
        for key, value in trained.items():
            layer, side, _ = key.removeprefix("text_model.").rsplit(".", 2)
            tensors[f"lora_te1_text_model_{layer.replace('.', '_')}.{ends[side == 'lora_B']}.weight"] = value
        save_file(tensors, path)
        self.record("kohya-clip", delta | more)

    def all(self):
        kind, usual, easy = self.kind, USUAL[self.kind], EASY[self.kind]
        linear = [name for name, layer in self.transformer.named_modules() if isinstance(layer, torch.nn.Linear)]
        in_blocks = [name for name in linear if "blocks." in name]
        patterns = {"rank_pattern": {easy[0]: 16}, "alpha_pattern": {easy[1]: 12}}
        self.peft("peft-easy", easy)
        self.peft("peft-qkv", QKV)
        self.peft("peft-usual", usual)
        self.peft("peft-blocks", in_blocks)
        self.peft("peft-all-linear", linear)
        self.peft("peft-proj-out", [*easy, "proj_out"])
        self.peft("peft-last-proj-out", rf"proj_out|.*\.{easy[0]}")
        self.peft("peft-regex", rf"\w*blocks\.\d+\.(\w+\.)?{easy[0]}|^\w*blocks\.0\.\w+\.{easy[1]}")
        self.peft("peft-alpha", easy, lora_alpha=10)
        self.peft("peft-rslora", easy, use_rslora=True)
        self.peft("peft-fp16", easy, dtype=torch.float16)
        self.peft("peft-bf16", easy, dtype=torch.bfloat16)
        self.peft("peft-patterns", easy, **patterns)
        self.peft("peft-ranks", easy, rank_pattern={easy[0]: 16}, alpha_pattern={easy[0]: 16})
        if kind != "klein":  # which has no biases
            self.peft("peft-lora-bias", easy, lora_bias=True)
        self.peft("peft-pickled", easy, pickled=True, lora_alpha=2)
        self.peft("peft-dora", easy, use_dora=True)
        if kind == "image":
            self.peft("peft-conv", [*easy, "pos_embed.proj"])
        self.diffusers("diffusers-usual", usual, lora_alpha=8)
        self.diffusers("diffusers-no-metadata", usual, metadata=False, dtype=torch.bfloat16)
        self.diffusers("diffusers-all-linear", linear)
        self.diffusers("diffusers-patterns", usual + easy, use_rslora=True, **patterns)
        self.diffusers("diffusers-bare", usual, bare=True)
        if kind in ("image", "edit"):
            self.kohya_with_clip()
            self.diffusers("diffusers-clip", usual, metadata=False, clip=True)
            self.renamed("peft-renamed-clip", "diffusers-clip", usual + CLIP)

        original, same = original_names(kind, self.transformer), {name: [name] for name in in_blocks}
        a_b = {"ends": ("lora_A", "lora_B"), "alpha": False, "dtype": torch.bfloat16}
        comfy = "diffusion_model.{}".format
        self.foreign("kohya", original, kohya)  # on Wan, this is musubi's layout
        self.foreign("comfy", original, comfy)
        self.foreign("onetrainer", same, lambda name: "lora_transformer_" + name.replace(".", "_"))
        self.foreign("comfy-ab", original, comfy, **a_b)
        if kind != "video":
            self.foreign("ai-toolkit", same, "transformer.{}".format, **a_b)
            return
        self.foreign("ai-toolkit", original, comfy, **a_b)
        self.foreign("diffsynth", original, str, **a_b | {"ends": ("lora_A.default", "lora_B.default")})
        biases = {f"{comfy(name)}.diff_b": f"{part}.bias" for name, (part,) in original.items()}
        self.foreign("lightx2v-bias", original, comfy, alpha=False, extra=biases)
        norms = {
            f"{comfy(name.removesuffix('.weight').replace('attn1', 'self_attn'))}.diff": name
            for name, _ in self.transformer.named_parameters()
            if re.search(r"attn1\.norm_[qk]", name)
        }
        self.foreign("lightx2v-norms", original, comfy, alpha=False, extra=biases | norms)

    def pairs(self):
        self.peft("peft-high-only", [*QKV, "ffn.net.2"])  # nothing in it says which expert it is for
        path, delta = self.begin("pair"), {}
        path.mkdir(exist_ok=True)
        for component, noise in (("transformer", "high"), ("transformer_2", "low")):
            names, ends = original_names("video", self.transformer), ("lora_down", "lora_up")
            tensors, more = self.drawn(names, "diffusion_model.{}".format, ends, True, torch.float16, component)
            save_file(tensors, path / f"{noise}_noise_model.safetensors")
            delta |= more
        self.record("pair", delta)
        shutil.copy(path / "low_noise_model.safetensors", path.with_name("Ink_LOW_v2.safetensors"))
        self.record("Ink_LOW_v2", {key: value for key, value in delta.items() if key.startswith("transformer_2.")})


def main(models, out):
    for kind in USUAL:
        Maker(kind, models / kind, out / kind).all()
    Maker("video", models / "video-pair", out / "video-pair").pairs()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
