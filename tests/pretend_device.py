"""A second device for machines that have none.

Inside `with PretendDevice():` the device "mps" exists. Its tensors really lie on the CPU, with a mark on
their storage, and operations on them are refused wherever CUDA or MPS would refuse them.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

DEVICE = torch.device("mps", 0)
_COPIES = {Tensor.copy_, Tensor.data.__set__, Tensor.grad.__set__}
_READS_ONLY_SHAPES = {Tensor.view_as, Tensor.expand_as, Tensor.reshape_as, Tensor.tensor_split}
_INDEXING = {Tensor.__getitem__, Tensor.__setitem__, Tensor.index_put_, Tensor.index_put}
_PLUMBING = {torch._C._nn._parse_to, torch._has_compatible_shallow_copy_type, torch.device}


class DeviceError(BaseException):
    """Not an Exception, so that no handler in the code under test can swallow or reword it."""


def _tensors(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return []


def _is_there(tensor):
    return getattr(tensor.untyped_storage(), "on_pretend_device", False)


def _is_ours(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == DEVICE.type


class PretendDevice(TorchFunctionMode):
    """Follows which device each tensor would be on. `operations` counts those done on the pretend one."""

    operations = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function in _PLUMBING:
            return function(*arguments, **options)
        if function in (Tensor.to, Tensor.cpu, Tensor.type_as):
            return self._move(function, *arguments, **options)
        tensors = _tensors([arguments, list(options.values())])
        there = [_is_there(tensor) for tensor in tensors]
        if options.get("device") is not None:
            return self._create(function, arguments, options)
        if not any(there):
            return function(*arguments, **options)
        if function == Tensor.device.__get__:
            return DEVICE
        if function == Tensor.is_cpu.__get__:
            return False
        if function in (Tensor.numpy, Tensor.__array__):
            raise DeviceError("can't convert a device tensor to numpy: use .cpu() first")
        if function in _COPIES or function in _READS_ONLY_SHAPES:
            return function(*arguments, **options)
        if function in _INDEXING:
            self._check_indexing(*arguments)
            result = function(*arguments, **options)
            return self._mark(result) if there[0] else result
        # A CPU tensor with no dimensions counts as a number, except as the target of an in-place operation.
        name = getattr(function, "__name__", str(function))
        in_place = name.endswith("_") and not name.endswith("__")
        if any(not on and tensor.ndim for tensor, on in zip(tensors, there, strict=True)) or (
            in_place and not there[0]
        ):
            raise DeviceError(f"{name}: expected all tensors to be on the same device")
        self._check_generator(options)
        return self._mark(function(*arguments, **options))

    def _mark(self, result):
        self.operations += 1
        for tensor in _tensors(result):
            if tensor.dtype == torch.float64:
                raise DeviceError("MPS has no float64")
            tensor.untyped_storage().on_pretend_device = True
        return result

    def _check_generator(self, options):
        if options.get("generator") is not None:
            raise DeviceError("a CPU generator cannot make numbers on the device")

    def _check_indexing(self, target, index, value=None, *rest):
        indices = [tensor for tensor in _tensors(index) if tensor.ndim]
        if not _is_there(target) and any(map(_is_there, indices)):
            raise DeviceError("indices should be on the CPU or on the device of the indexed tensor")
        # Assigning to a slice is a copy, which may cross devices. Assigning through indices may not.
        if indices and isinstance(value, Tensor) and value.ndim and _is_there(value) != _is_there(target):
            raise DeviceError("index_put: expected all tensors to be on the same device")

    def _create(self, function, arguments, options):
        ours = _is_ours(options["device"])
        if ours:
            self._check_generator(options)
        result = function(*arguments, **options | ({"device": "cpu"} if ours else {}))
        if function in (torch.as_tensor, torch.asarray) and _is_there(result) != ours:
            result = result.clone()
        return self._mark(result) if ours else result

    def _move(self, function, tensor, *arguments, **options):
        given = [*arguments, *options.values(), *(["cpu"] if function == Tensor.cpu else [])]
        places = [_is_there(item) for item in given if isinstance(item, Tensor)]
        places += [_is_ours(item) for item in given if isinstance(item, str | torch.device)]
        ours = places[0] if places else _is_there(tensor)
        arguments = ["cpu" if _is_ours(item) else item for item in arguments]
        options = {name: "cpu" if _is_ours(item) else item for name, item in options.items()}
        result = function(tensor, *arguments, **options)
        if ours != _is_there(tensor):
            result = result.clone()
        return self._mark(result) if ours else result
