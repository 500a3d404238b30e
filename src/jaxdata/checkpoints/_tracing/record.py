"""`record`, which traces one call of a torch module. It never imports torch itself."""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

from jaxdata._tensors.given import lazy_tree
from jaxdata._tensors.lazy import Lazy
from jaxdata.checkpoints._tracing.copies import Copies
from jaxdata.checkpoints._tracing.trace import ModuleCall, Trace
from jaxdata.checkpoints._tracing.undo import undoing_changes
from jaxdata.checkpoints._tracing.values import as_numpy, copied_for_torch, is_dense, leaves, plain
from jaxdata.errors import DataError, warn

_LONGEST_SETTING = 64


def record(module: Any, /, *args: Any, **kwargs: Any) -> Trace:
    """Calls a torch module once, and records its weights and every layer's inputs and outputs.

    The module runs without gradients, in whichever mode it is in, so call `.eval()` first. The
    module, the inputs and torch's random state are left as they were, even if the call raises.
    `torch.compile` and `DataParallel` wrappers are removed, so they add nothing to the names.

    The trace holds a copy of the weights and of each distinct activation. The first 256 MiB stay in
    memory. The rest go to a temporary file in `TMPDIR`, which is deleted with the trace.

    Args:
        module: A `torch.nn.Module`, on any device.
        *args: Its inputs, which may be nested. NumPy and JAX arrays become tensors of the same
            dtype.
        **kwargs: Its keyword inputs, which are treated in the same way.

    Returns:
        The trace, for `suggest`, `compare` and `restore`.
    """
    root, copies = _unwrapped(module), Copies()
    _check_weights(root)
    args, kwargs = copied_for_torch((args, kwargs), root, move=_is_parallel(module))
    given_args = tuple(as_numpy(each, str(number)) for number, each in enumerate(args))
    # A JAX model with other keywords takes these by position, most likely in the same order.
    order = [*inspect.signature(root.forward).parameters, *kwargs]
    given_kwargs = {key: as_numpy(kwargs[key], key) for key in sorted(kwargs, key=order.index)}
    calls: list[ModuleCall] = []
    with undoing_changes(root, copies), _layer_by_layer(root), sys.modules["torch"].no_grad():
        tensors = {
            name: copies.of_weight(lazy_tree(each, name))
            for name, each in root.state_dict().items()
            if is_dense(each)
        }
        layers = dict(root.named_modules())
        for path, each in layers.items():
            _watch(each, path, calls, copies)
        root(*args, **kwargs)
    if not calls or calls[0].path:
        raise DataError(
            f"{type(root).__name__} overrides __call__ and runs no hooks. Rename that to forward."
        )
    _warn_of_training(layers, calls)
    return Trace(tensors, given_args, given_kwargs, calls)


def _unwrapped(module: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(module, torch.nn.Module):
        raise DataError(f"record needs a torch.nn.Module, not {type(module).__name__}.")
    if "_orig_mod" in module._modules:
        return _unwrapped(module._orig_mod)
    return _unwrapped(module.module) if _is_parallel(module) else module


def _is_parallel(module: Any) -> bool:
    parallel = sys.modules["torch"].nn.parallel
    module = module._modules.get("_orig_mod", module)
    return isinstance(module, parallel.DataParallel | parallel.DistributedDataParallel)


def _check_weights(root: Any) -> None:
    for name, tensor in (*root.named_parameters(), *root.named_buffers()):
        if sys.modules["torch"].nn.parameter.is_lazy(tensor):
            raise DataError(f"{name!r} has no values yet. Call the module once, then record it.")
    for name, tensor in root.named_parameters():
        lazy_tree(tensor, name)  # Refuses one that is meta, sparse or distributed.


@contextlib.contextmanager
def _layer_by_layer(root: Any) -> Iterator[None]:
    """Turns off compiling, fused kernels and replicas, so that every hook runs.

    The caller must undo the changes to the module.
    """
    torch = sys.modules["torch"]
    for module in list(root.modules()):
        if isinstance(module, torch.nn.DataParallel):
            module.device_ids = module.device_ids[:1]
        for name, child in module._modules.items():
            if child is not None and "_orig_mod" in child._modules:
                module._modules[name] = child._orig_mod
    with contextlib.ExitStack() as stack:
        attention = torch.backends.mha
        stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        if "torch._dynamo" in sys.modules:  # Slow to import, and without it nothing is compiled.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _watch(module: Any, path: str, calls: list[ModuleCall], copies: Copies) -> None:
    """Adds the module's calls to `calls`. Its own hooks count as a part of it."""
    running: list[ModuleCall] = []

    def tensors_in(value: Any) -> dict[str, Lazy]:
        found = ((key, each) for key, each in leaves(value) if is_dense(each))
        return {key: copies.of_activation(lazy_tree(each, path)) for key, each in found}

    def before(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = tensors_in(args) | tensors_in(kwargs)
        calls.append(ModuleCall(path, type(module).__name__, _settings(module), inputs, {}))
        running.append(calls[-1])

    def after(_: Any, _args: Any, result: Any) -> None:
        running.pop().outputs.update(tensors_in(result))

    base = sys.modules["torch"].nn.Module  # TorchScript's own methods refuse hooks.
    base.register_forward_pre_hook(module, before, prepend=True, with_kwargs=True)
    base.register_forward_hook(module, after)


def _settings(module: Any) -> dict[str, Any]:
    settings = {"training": bool(module.training)}
    for name, value in vars(module).items():
        if not name.startswith("_") and (setting := _setting(value)) is not None:
            settings[name] = setting
    return settings


def _setting(value: Any) -> Any:
    if isinstance(value, tuple | list) and len(value) <= _LONGEST_SETTING:
        items = tuple(map(plain, value))
        return items if all(isinstance(each, int | float) for each in items) else None
    if isinstance(value := plain(value), str):
        return value if len(value) <= _LONGEST_SETTING else None
    return value if isinstance(value, int | float) else None


def _warn_of_training(layers: dict[str, Any], calls: list[ModuleCall]) -> None:
    batch_norm = sys.modules["torch"].nn.modules.batchnorm._BatchNorm
    for call in calls:
        # Attention and recurrent layers have a rate of their own, and no Dropout inside.
        rate = call.settings.get("p" if "Dropout" in call.kind else "dropout")
        if call.settings["training"] and (rate or isinstance(layers[call.path], batch_norm)):
            warn(
                f"{call.path or 'The module'} ({call.kind}) is in training mode, so a model that "
                "runs for inference will not match this trace. Call .eval() on the module first."
            )
            return
