"""torch as the judge of what was read or written."""

import numpy as np

from tests.optional import torch


def bits(tensor):
    """The dtype, shape and bytes of a torch tensor or a NumPy array."""
    if hasattr(tensor, "detach"):
        plain = tensor.detach().clone(memory_format=torch.contiguous_format)
        data = plain.reshape(-1).view(torch.uint8).numpy().tobytes()
        return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data
    return tensor.dtype.name, tensor.shape, np.asarray(tensor).tobytes()


def assert_bit_exact(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name in expected:
        assert bits(actual[name]) == bits(expected[name]), name


def randomized(module, seed=0):
    """No parameter stays all ones or zeros, where a wrong mapping could hide."""
    torch.manual_seed(seed)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(
                torch.rand_like(tensor) + 0.5 if "var" in name else torch.randn_like(tensor) / 3
            )
    return module.eval()


def odd_tensors():
    base = torch.randn(4, 6, 5, generator=torch.Generator().manual_seed(0))
    return {
        "z.weight": base,
        "a.0.view": base.permute(2, 0, 1)[1:, :, ::2],
        "a.1.bf16": base.bfloat16(),
        "fp8": base.to(torch.float8_e4m3fn),
        "count": torch.tensor(2**40),
        "flags": base[0] > 0,
    }
