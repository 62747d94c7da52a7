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


def pair(rows, columns, rank):
    return torch.randn(rows, rank) * 0.4, torch.randn(rank, columns) * 0.4


def lora_layer(rows, columns):
    """Each *_layer returns one layer's tensors by the ends of their names, and their change."""
    up, down = pair(rows, columns, RANK)
    return {"lora_up.weight": up, "lora_down.weight": down, "alpha": torch.tensor(1.0)}, up @ down / RANK


def toolkit_layer(rows, columns):
    up, down = pair(rows, columns, RANK)
    return {"lora_B.weight": up * 0.2, "lora_A.weight": down}, up * 0.2 @ down


def loha_layer(rows, columns):
    (a, b), (c, d) = pair(rows, columns, RANK), pair(rows, columns, RANK)
    tensors = {"hada_w1_a": a, "hada_w1_b": b, "hada_w2_a": c, "hada_w2_b": d, "alpha": torch.tensor(2.0)}
    return tensors, (a @ b) * (c @ d) * 2 / RANK


def lokr_layer(rows, columns):
    """Four blocks of rows, so that q, k and v end inside one."""
    outer, (up, down) = torch.randn(4, 2), pair(rows // 4, columns // 2, 2)
    tensors = {"lokr_w1": outer, "lokr_w2_a": up, "lokr_w2_b": down, "alpha": torch.tensor(0.5)}
    return tensors, torch.kron(outer, up @ down) * 0.5 / 2


def whole_lokr_layer(rows, columns):
    """Its alpha is the huge rank with which people ask for whole factors, and which float16 cannot hold."""
    outer, inner = torch.randn(4, 4) * 0.3, torch.randn(rows // 4, columns // 4) * 0.3
    return {"lokr_w1": outer, "lokr_w2": inner, "alpha": torch.tensor(1e10).half()}, torch.kron(outer, inner)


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

    def trained(self, module, component, targets, dtype=torch.float32, method=peft.LoraConfig, **config):
        """Returns a PEFT model with random adapter weights, their tensors as saved, and the delta."""
        usual = {"lora_alpha": RANK} if method is peft.LoraConfig else {}
        config = method(**{"r": RANK, "target_modules": targets} | usual | config)
        model = peft.get_peft_model(copy.deepcopy(module), config)
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                if re.search(r"\.(lora_[AB]\.|lokr_|hada_)", name):
                    parameter.copy_((torch.randn_like(parameter) * 0.2).to(dtype))
                elif "magnitude" in name:
                    parameter.mul_(0.5 + torch.rand_like(parameter))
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

    def by_layer(self, case, names, key_of, layer, dora=None, metadata=None):
        """A file of `layer`'s tensors. `dora` is the name and the shape of the magnitudes, with -1 for their axis."""
        path, tensors, delta = self.begin(case).with_suffix(".safetensors"), {}, {}
        for name, parts in names.items():
            weights = [self.transformer.get_submodule(part).weight.detach() for part in parts]
            base = torch.cat(weights)
            own, change = layer(*base.shape)
            if dora:
                axis = 1 if dora[1][0] == -1 else 0
                magnitudes = base.norm(dim=axis, keepdim=True)
                magnitudes *= 0.5 + torch.rand_like(magnitudes)
                own[dora[0]] = magnitudes.reshape(dora[1])
                change = torch.nn.functional.normalize(base + change, dim=axis) * magnitudes - base
            tensors |= {f"{key_of(name)}.{end}": value for end, value in own.items()}
            rows = change.split([len(weight) for weight in weights])
            delta |= {f"transformer.{part}.weight": value for part, value in zip(parts, rows, strict=True)}
        save_file(tensors, path, metadata)
        self.record(case, delta)

    def restated(self, case, source, metadata, strength):
        """The tensors of `source`, whose strength is 1, under a header that states another."""
        path = self.begin(case).with_suffix(".safetensors")
        (file,) = path.with_name(source).glob("*.safetensors")
        save_file(load_file(file), path, metadata)
        change = load_file(self.out / "changes" / f"{source}.safetensors")
        self.record(case, {key: value * strength for key, value in change.items()})

    def methods(self, original, same):
        """LoKr, LoHa and DoRA."""
        usual, comfy = USUAL[self.kind], "diffusion_model.{}".format
        self.peft("peft-dora", usual, use_dora=True, lora_alpha=2)
        self.by_layer("kohya-lokr", original, kohya, lokr_layer, metadata={"ss_network_alpha": "0.5"})
        self.by_layer("kohya-dora", original, kohya, lora_layer, ("dora_scale", (-1, 1)))
        self.by_layer("kohya-dora-inputs", original, kohya, lora_layer, ("dora_scale", (1, -1)))
        self.by_layer("kohya-loha-dora", original, kohya, loha_layer, ("dora_scale", (-1, 1)))
        if self.kind == "image":
            conv = ["to_q", "pos_embed.proj"]
            self.peft("peft-conv-dora", conv, use_dora=True)
            self.peft("peft-conv-lokr", conv, method=peft.LoKrConfig, r=2, alpha=8)
            self.peft("peft-tucker-lokr", conv, method=peft.LoKrConfig, r=2, alpha=32, use_effective_conv2d=True)
            self.peft("peft-tucker-loha", conv, method=peft.LoHaConfig, alpha=64, use_effective_conv2d=True)
        if self.kind != "klein":
            return
        self.peft("peft-lokr", usual, method=peft.LoKrConfig, r=1, alpha=16, decompose_both=True)
        self.peft("peft-lokr-whole", usual, method=peft.LoKrConfig, r=64, alpha=32, alpha_pattern={"to_k": 128})
        self.peft("peft-loha", usual, method=peft.LoHaConfig, alpha=16)
        self.diffusers("diffusers-dora", usual, use_dora=True, use_rslora=True)
        self.by_layer("ai-toolkit-lokr", original, comfy, whole_lokr_layer)
        self.by_layer("ai-toolkit-dora", original, comfy, toolkit_layer, ("magnitude", (-1,)))
        self.by_layer("kohya-loha", original, kohya, loha_layer)
        header = {"lycoris_config": json.dumps({"algo": "lokr", "linear_dim": 10000, "linear_alpha": 1, "factor": 4})}
        flat = lambda name: "lycoris_" + name.replace(".", "_")  # noqa: E731
        self.by_layer("simpletuner-lokr", same, flat, whole_lokr_layer, metadata=header)
        self.by_layer("simpletuner-lokr-dora", same, flat, lokr_layer, ("dora_scale", (-1, 1)), header)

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
        self.methods(original, same)
        if kind == "image":
            self.restated("header-alpha", "comfy-ab", {"alpha": "0.5"}, 0.5 / RANK)
            header = {"lora_adapter_metadata": json.dumps({"transformer.r": RANK, "transformer.lora_alpha": 2})}
            self.restated("header-prefix", "comfy-ab", header, 2 / RANK)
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
        self.with_image_layers("lightx2v-image", "lightx2v-norms")

    def with_image_layers(self, case, source):
        """As LightX2V's low-noise file for Wan 2.2 I2V, it also adapts layers that only Wan 2.1 I2V has."""
        self.restated(case, source, None, 1)
        tensors, blocks = {}, [f"blocks.{index}.cross_attn" for index in range(len(self.transformer.blocks))]
        for layer in ("img_emb.proj.1", "img_emb.proj.3", *(f"{at}.{side}_img" for at in blocks for side in "kv")):
            up, down = pair(32, 32, RANK)
            tensors |= {f"{layer}.lora_up.weight": up, f"{layer}.lora_down.weight": down}
            tensors[f"{layer}.diff_b"] = torch.randn(32)
        for layer in ("img_emb.proj.0", "img_emb.proj.4", *(f"{at}.norm_k_img" for at in blocks)):
            tensors[f"{layer}.diff"] = torch.randn(32)
        file = self.out / "adapters" / f"{case}.safetensors"
        own = {key: value.clone() for key, value in load_file(file).items()}
        save_file(own | {f"diffusion_model.{key}": value for key, value in tensors.items()}, file)

    def pairs(self):
        self.peft("peft-high-noise", [*QKV, "ffn.net.2"], lora_alpha=16)  # only its folder names its expert
        path, delta = self.begin("pair"), {}
        path.mkdir(exist_ok=True)
        for component, noise in (("transformer", "high"), ("transformer_2", "low")):
            names, ends = original_names("video", self.transformer), ("lora_down", "lora_up")
            tensors, more = self.drawn(names, "diffusion_model.{}".format, ends, True, torch.float16, component)
            save_file(tensors, path / f"{noise}_noise_model.safetensors")
            delta |= more
        self.record("pair", delta)
        shutil.copy(path / "low_noise_model.safetensors", path.with_name("wan22_low_drift.safetensors"))
        self.record("wan22_low_drift", {key: value for key, value in delta.items() if key.startswith("transformer_2.")})


def main(models, out):
    for kind in USUAL:
        Maker(kind, models / kind, out / kind).all()
    Maker("video", models / "video-pair", out / "video-pair").pairs()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
