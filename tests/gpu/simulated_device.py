"""A second device that computes on the CPU, and refuses what a GPU would refuse.

Importing this registers the device with torch for good, so do it in a process of its own.
"""

from contextlib import contextmanager

import torch
from lightning.pytorch.accelerators import Accelerator
from torch.utils import backend_registration

from lightning_atlas import precision

aten = torch.ops.aten
NAME = "simulated"


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
torch.autograd.set_multithreading_enabled(False)
DEVICE = torch.device(NAME, 0)

# As on CUDA, these take their indices from the CPU, and those refuse even a CPU's scalar.
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_WITHOUT_SCALARS = {aten.cat, aten.stack, aten.gather, aten.index_select, aten.searchsorted}


class SimulatedAccelerator(Accelerator):
    def setup_device(self, device): ...

    def teardown(self): ...

    name = staticmethod(lambda: NAME)
    is_available = staticmethod(lambda: True)
    auto_device_count = staticmethod(lambda: 1)
    parse_devices = staticmethod(lambda devices: 1)
    get_parallel_devices = staticmethod(lambda devices: [DEVICE])


@contextmanager
def float64(is_there):
    """With it the device is like CUDA, and without it like Apple's MPS."""
    OnDevice.has_float64 = is_there
    if is_there:
        precision.HAS_FLOAT64.add(NAME)
    try:
        yield
    finally:
        precision.HAS_FLOAT64.discard(NAME)


class OnDevice(torch.Tensor):
    """A tensor that says that it is on the device, and keeps its values in a CPU tensor."""

    has_float64 = True
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        if held.dtype in (torch.float64, torch.complex128) and not cls.has_float64:
            raise TypeError("This device has no float64.")
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=DEVICE
        )
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, *args, **(kwargs or {}))

    # torch does the rest through a storage, which this tensor lacks.

    def __repr__(self):
        return f"OnDevice({self.held!r})"

    def __format__(self, form):
        return format(self.held, form)

    def __reduce_ex__(self, protocol):
        return self.held.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, copies):
        twin = copies[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update(vars(self) | {"held": twin.held})
        return twin

    def tolist(self):
        return self.held.tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("A tensor on the device cannot become an array. Use .cpu() first.")
        return self.held.numpy().copy()


def _run(operation, /, *args, **kwargs):
    if operation.overloadpacket in (aten.to, aten.type_as):  # Inference mode leaves them whole.
        return operation.decompose(*args, **kwargs)
    ours, others = [], []

    def unwrap(value):
        if isinstance(value, OnDevice):
            ours.append(value)
            return value.held
        if isinstance(value, torch.Tensor):
            others.append(value)
        return [unwrap(item) for item in value] if isinstance(value, list | tuple) else value

    plain_args, plain_kwargs = unwrap(args), {key: unwrap(each) for key, each in kwargs.items()}
    _require_one_device(operation.overloadpacket, args, kwargs, others)
    stays = True
    if kwargs.get("device") is not None:
        stays, plain_kwargs["device"] = kwargs["device"].type == NAME, torch.device("cpu")
    result = operation(*plain_args, **plain_kwargs)

    def wrap(value):
        if isinstance(value, list | tuple):
            return type(value)(map(wrap, value))
        if not isinstance(value, torch.Tensor) or not stays:
            return value
        if operation._schema.is_mutable:
            if any(value is other for other in others):
                return value
            for tensor in ours:
                if tensor.held is value:
                    return _with_layout_of_held(tensor)
        if operation.is_view and not args[0].is_inference():
            with torch.inference_mode(False):
                return OnDevice(value)
        return OnDevice(value)

    return wrap(result)


def _require_one_device(operation, args, kwargs, on_cpu):
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{operation} draws on the device from a generator of the CPU.")
    if operation is aten.copy_:
        return
    if operation in _INDEXING and isinstance(args[0], OnDevice):
        on_cpu = [each for each in on_cpu if not any(each is index for index in args[1])]
    written = args[0] if operation.__name__.endswith("_") else kwargs.get("out")
    if any(each.ndim or each is written or operation in _WITHOUT_SCALARS for each in on_cpu):
        raise RuntimeError(f"{operation} mixes the device with the CPU.")


def _with_layout_of_held(tensor):
    """After an operation such as `squeeze_` or `resize_`."""
    held = tensor.held
    if (tensor.shape, tensor.stride()) != (held.shape, held.stride()):
        tensor.data = OnDevice(held)
    return tensor


# Operations without a tensor of ours among their inputs reach the device through these.
_kernels = torch.library.Library("aten", "IMPL")
for _maker in (aten.empty.memory_format, aten.empty_strided.default):
    _kernels.impl(_maker, lambda *a, _maker=_maker, **k: _run(_maker, *a, **k), "PrivateUse1")
_kernels.impl(
    "_copy_from", lambda source, target, *_: _run(aten.copy_.default, target, source), "PrivateUse1"
)
