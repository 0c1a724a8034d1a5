"""Quantized checkpoints, written from known integers and scales, and the floats that they mean.

Each writer takes a matrix's shape, and returns its tensors and its dequantized weights.
"""

import json
import shutil

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def packed(integers, bits, order=None):
    """Pack the last dimension into words, whose lowest bits take the first number of `order`."""
    runs = integers.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (runs << torch.arange(0, 32, bits)).sum(-1).int().contiguous()


def random_integers(shape, bits, group, symmetric, dtype, shuffled=False):
    """Return unsigned integers, zero points, scales, each column's group, and the weights."""
    height, width = shape
    groups = torch.arange(width) // (width if group == -1 else group)
    groups = groups[torch.randperm(width)] if shuffled else groups
    grid = height, int(groups.max()) + 1
    integers = torch.randint(2**bits, shape)
    zeros = torch.full(grid, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, grid)
    scales = ((torch.rand(grid) + 0.5) * 3 / 2**bits / width**0.5).to(dtype)
    return (
        integers,
        zeros,
        scales,
        groups,
        (integers - zeros[:, groups]) * scales[:, groups].float(),
    )


def gptq(shape, bits=4, group_size=128, sym=True, desc_act=False, checkpoint_format="gptq"):
    integers, zeros, scales, groups, weights = random_integers(
        shape, bits, group_size, sym, torch.float16, desc_act
    )
    lowered = zeros - int(checkpoint_format == "gptq")  # A zero then borrows from the next.
    tensors = {"qweight": packed(integers, bits).T, "qzeros": packed(lowered.T, bits)}
    return tensors | {"scales": scales.T, "g_idx": groups.int()}, weights


def awq(shape, group_size=128):
    integers, zeros, scales, _, weights = random_integers(shape, 4, group_size, False, torch.half)
    words, points = (packed(each.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (integers, zeros))
    return {"qweight": words, "qzeros": points, "scales": scales.T}, weights


def compressed(shape, num_bits=4, group_size=-1, symmetric=True, actorder=None, pack=True):
    dtype = torch.bfloat16 if num_bits == 4 else torch.float16
    integers, zeros, scales, groups, weights = random_integers(
        shape, num_bits, group_size, symmetric, dtype, actorder == "group"
    )
    if pack:
        tensors = {"weight_packed": packed(integers, num_bits), "weight_shape": torch.tensor(shape)}
        zeros = packed(zeros.T, num_bits).T
    else:
        integers, zeros = ((each - 2 ** (num_bits - 1)).char() for each in (integers, zeros))
        tensors = {"weight": integers, "input_scale": torch.ones(1)}
        tensors["input_zero_point"] = torch.ones(1, dtype=torch.int8)
    tensors |= {} if symmetric else {"weight_zero_point": zeros}
    tensors |= {"weight_g_idx": groups.int()} if actorder == "group" else {}
    return tensors | {"weight_scale": scales}, weights


def fp8(shape, block=(128, 128), name="weight_scale_inv", dtype=torch.float32):
    """A block's side of -1 spans the whole matrix."""
    values = (torch.randn(shape) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    rows, columns = (
        torch.arange(n) // (n if side == -1 else side) for n, side in zip(shape, block, strict=True)
    )
    scales = ((torch.rand(rows[-1] + 1, columns[-1] + 1) + 0.5) / 80 / shape[1] ** 0.5).to(dtype)
    weights = values.float() * scales[rows][:, columns].float()
    return {"weight": values, name: scales.squeeze() if block == (-1, -1) else scales}, weights


def mxfp4(shape):
    codes = torch.randint(16, shape, dtype=torch.uint8)
    exponents = torch.randint(120, 123, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)
    weights = E2M1[codes.long()] * 2.0 ** (exponents.repeat_interleave(32, -1) - 127.0)
    pairs = codes[..., ::2] | codes[..., 1::2] << 4
    return {"weight_packed": pairs, "weight_scale": exponents}, weights


def compressed_settings(**weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head"]}


def is_projection(name):
    return name.endswith(("_proj.weight", "_proj", "w1.weight", "w2.weight", "w3.weight"))


def save_pair(source, target, settings, write, chosen=is_projection):
    """Return the folders of a quantized model, and of the same model in floats."""
    torch.manual_seed(0)
    from safetensors.torch import load_file, save_file  # The kernels' tests on Arm lack it.

    floats, tensors = load_file(source / "model.safetensors"), {}
    for name, weight in floats.items():
        if not chosen(name):
            tensors[name] = weight
        elif weight.dim() == 3:  # These are gpt-oss's experts, as [expert, in, out].
            own, weights = write(weight.mT.shape)
            tensors[f"{name}_blocks"] = own["weight_packed"].unflatten(-1, (-1, 16))
            tensors[f"{name}_scales"], floats[name] = own["weight_scale"], weights.mT
        else:
            own, floats[name] = write(weight.shape)
            tensors |= {name.removesuffix("weight") + key: each for key, each in own.items()}
    config = json.loads((source / "config.json").read_text())
    for kind, own in (("quantized", tensors), ("floats", floats)):
        shutil.copytree(source, target / kind)
        own = {name: each.contiguous() for name, each in own.items()}
        save_file(own, target / kind / "model.safetensors", {"format": "pt"})
    config["quantization_config"] = settings
    (target / "quantized" / "config.json").write_text(json.dumps(config))
    return target / "quantized", target / "floats"
