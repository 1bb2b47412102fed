"""A float32 weight that is stored in 16 bits for as long as that loses nothing."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Parameter, functional
from torch.utils._pytree import tree_leaves, tree_map_only

from kvfold.kernels.choice import choose_backend

HALVES = torch.bfloat16, torch.float16
_BLOCK = 16
_MOST_FEATURES = 1 << 20

# These read no element.
_METADATA = {"__len__", "_has_compatible_shallow_copy_type", "dim", "element_size", "get_device", "is_complex"}
_METADATA |= {"is_contiguous", "is_floating_point", "is_inference", "is_pinned", "is_shared", "ndimension", "numel"}
_METADATA |= {"nelement", "size", "storage", "storage_offset", "stride", "untyped_storage"}
# These only pick elements, so they are as exact in 16 bits. Any that is missing here is slower, and still right.
_VIEW_PROPERTIES = {"data", "T", "mT", "H", "mH", "real"}
_CASTS = {"bfloat16", "double", "float", "half", "type_as"}
_SELECTIONS = {"__getitem__", "chunk", "contiguous", "cpu", "detach", "flatten", "gather", "index_select", "narrow"}
_SELECTIONS |= {"permute", "reshape", "select", "split", "squeeze", "t", "take", "to", "transpose", "unbind"}
_SELECTIONS |= {"unflatten", "unsqueeze", "view", *_VIEW_PROPERTIES, *_CASTS}
# These write, or hand out the memory to code that may write to it and takes it for `dtype`.
_WRITES = {"__setitem__", "__array__", "__dlpack__", "numpy"}
_WRITES |= {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")}


class _Aliases:
    """A weight and the views of it, which must all move to float32 together."""

    def __init__(self, whole: Tensor) -> None:
        self.whole = whole
        self.members: weakref.WeakValueDictionary[int, NarrowWeight] = weakref.WeakValueDictionary()
        self.was_converted = False


class NarrowWeight(Tensor):
    """Behaves as the float32 tensor that it stands for.

    Arithmetic reads a float32 copy of it. Before the first write, through a view or not, and before it requires a
    gradient, the very same object becomes an ordinary float32 tensor, and so do its views. `detach()`, and hence a
    state dict, shows the 16-bit dtype, so that a checkpoint is saved from it without a copy.
    """

    conversions = 0
    """How many instances have become ordinary tensors in this process. A 16-bit weight never moves otherwise."""
    stored: Tensor
    """The plain 16-bit tensor."""
    aliases: _Aliases
    _shown_dtype: torch.dtype

    @classmethod
    def parameter(cls, halved: Tensor) -> Self:
        """Wrap a contiguous 16-bit tensor that has its storage to itself."""
        weight = cls._alias(halved, _Aliases(halved), torch.float32)
        vars(weight)["_is_param"] = True  # how a subclass counts as a Parameter
        return weight

    @classmethod
    def _alias(cls, halved: Tensor, aliases: _Aliases, shown_dtype: torch.dtype) -> Self:
        with torch.inference_mode(halved.is_inference()):
            alias: Self = Tensor._make_subclass(cls, halved)
        alias.stored, alias.aliases, alias._shown_dtype = halved, aliases, shown_dtype
        aliases.members[id(alias)] = alias
        return alias

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._shown_dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.stored.device  # four times as fast as through __torch_function__

    @property
    def was_converted(self) -> bool:
        """Whether any operation has needed a float32 copy of it."""
        return self.aliases.was_converted

    def widen(self) -> None:
        """Become an ordinary float32 tensor, as do all that share its storage."""
        aliases = self.aliases
        with torch.inference_mode(aliases.whole.is_inference()):
            wide = aliases.whole.float()
            for alias in list(aliases.members.values()):
                old = alias.stored
                alias.become(wide.as_strided(old.shape, old.stride(), old.storage_offset()))

    def become(self, data: Tensor) -> None:
        """Turn this very object into an ordinary tensor that holds `data`."""
        NarrowWeight.conversions += 1
        with torch._C.DisableTorchFunctionSubclass():
            self.data = data
        del self.aliases.members[id(self)], self.stored, self.aliases, self._shown_dtype
        self.__class__ = Parameter if vars(self).pop("_is_param", False) else Tensor  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.parameter(self.stored.clone()) if isinstance(self, Parameter) else self.stored.float()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if isinstance(self, Parameter):
            return self.parameter, (self.stored,)
        return self.stored.to(self.dtype).__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.embedding and not kwargs.get("max_norm"):
            return func(args[0], args[1].stored, *args[2:], **kwargs).float()
        if func is functional.linear and len(args) == 2 and not kwargs and (product := _multiply(*args)) is not None:
            return product
        name, first = getattr(func, "__name__", ""), args[0] if args else None
        if name in ("__get__", "__set__"):
            attribute = func.__self__.__name__  # type: ignore[attr-defined]
            if name == "__set__":
                return first.set_attribute(attribute, args[1])  # type: ignore[union-attr]
            if (name := attribute) not in _VIEW_PROPERTIES:
                return func(stored(args[0]))
        if name in _METADATA:
            return func(*map(stored, args), **kwargs)
        if isinstance(first, cls) and (result := first.call_in_16_bits(func, name, args[1:], kwargs)) is not _UNFIT:
            return result
        is_write = name in _WRITES or name == "data_ptr" or (name.endswith("_") and not name.endswith("__"))
        written = tree_leaves([first if is_write else None, kwargs.get("out")])
        if not any(isinstance(leaf, cls) for leaf in written):
            return _call_on_copies(func, args, kwargs)
        for leaf in written:
            widen(leaf)
        return func(*args, **kwargs)

    def set_attribute(self, attribute: str, value: Any) -> None:
        if attribute == "data":
            if not (isinstance(value, NarrowWeight) and value.stored.is_set_to(self.stored)):
                widen(value)
                self.become(value)
        elif value is not None and value is not False:  # a gradient, or the need for one
            self.widen()
            setattr(self, attribute, value)

    def call_in_16_bits(self, func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run `func` on the stored tensor if the result is exact, and return `_UNFIT` otherwise."""
        halved, given = self.stored, [*args, *kwargs.values()]
        is_shown = self.dtype == halved.dtype
        if name == "requires_grad_" and given == [False]:
            return self
        if name == "data_ptr" and is_shown:
            return halved.data_ptr()
        # load_state_dict with another 16-bit checkpoint keeps the fast kernel.
        if name == "copy_" and isinstance(self, Parameter) and args and fits_in(halved.dtype, args[0]):
            halved.copy_(stored(args[0]).detach())
            return self
        if name not in _SELECTIONS or "out" in kwargs or any(isinstance(value, NarrowWeight) for value in given):
            return _UNFIT
        is_cast = name in _CASTS or any(isinstance(value, torch.dtype) for value in given)
        is_cast = is_cast or (name == "to" and any(isinstance(value, Tensor) for value in given))
        if name == "view" and is_cast:  # of the bytes
            if not is_shown:
                self.widen()
            return func(stored(self), *args, **kwargs)

        def present(part: Tensor) -> Tensor:
            if not _share_storage(part, halved):
                return part if is_cast else part.float()
            if is_cast and not is_shown:
                return part.clone()
            if part is halved:
                return self
            return self._alias(part, self.aliases, halved.dtype if name == "detach" else self.dtype)

        return tree_map_only(Tensor, present, func(halved, *args, **kwargs))


_UNFIT = object()


def stored(tensor: Tensor) -> Tensor:
    """Return the plain tensor that holds a weight's bytes."""
    return getattr(tensor, "stored", tensor)


def widen(tensor: object) -> None:
    if isinstance(tensor, NarrowWeight):
        tensor.widen()


def fits_in(dtype: torch.dtype, tensor: Any) -> bool:
    """Return whether `dtype` holds every number of a tensor exactly."""
    if not isinstance(tensor := stored(tensor), Tensor) or not tensor.is_cpu or not tensor.ndim:
        return False
    parts = () if tensor.dtype == dtype else tensor.detach().split(256)
    return all(torch.equal(part.to(dtype).to(part.dtype), part) for part in parts)


def can_narrow(shape: Sequence[int], dtype: torch.dtype) -> bool:
    """Return whether the kernel can multiply by such a matrix."""
    return dtype in HALVES and all(0 < size <= _MOST_FEATURES and size % _BLOCK == 0 for size in shape)


def is_native_product(input: Tensor, weight: Tensor) -> bool:
    """Return whether the kernel may stand in for `linear(input, weight)`, for a `stored` matrix that it can read."""
    return (
        input.dtype is torch.float32
        and weight.dtype in HALVES
        and input.is_cpu
        and input.shape[-1] == weight.shape[1]
        and not (torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad))
        and not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu") or torch._C._is_tracing())
    )


def _multiply(input: Tensor, weight: Tensor) -> Tensor | None:
    """Return `linear(input, weight)` with no float32 copy of a matrix, such as one expert's, or else None."""
    matrix = stored(weight)
    is_plain = type(input) is Tensor and input.ndim > 0 and matrix.ndim == 2 and can_narrow(matrix.shape, matrix.dtype)
    if is_plain and is_native_product(input, matrix) and (multiply := choose_backend(input.device).multiply):
        return multiply(input, matrix)
    return None


def _share_storage(first: Tensor, second: Tensor) -> bool:
    is_plain = type(first) is Tensor and first.layout == torch.strided
    return is_plain and first.untyped_storage() is second.untyped_storage()


def _call_on_copies(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    copies: list[tuple[NarrowWeight, Tensor]] = []

    def copy(weight: NarrowWeight) -> Tensor:
        weight.aliases.was_converted = True
        with torch.inference_mode(False):  # so that it has a version
            copies.append((weight, weight.stored.float()))
        return copies[-1][1]

    copied_args, copied_kwargs = tree_map_only(NarrowWeight, copy, (args, kwargs))
    with torch._C.DisableTorchFunctionSubclass():
        result = func(*copied_args, **copied_kwargs)
    # No list names every operation that writes, as with inplace=True, or that returns a view.
    if written := [(weight, wide) for weight, wide in copies if wide._version]:
        for weight, wide in written:
            widen(weight)
            weight.copy_(wide)
    elif viewed := [weight for weight, wide in copies if any(_share_storage(out, wide) for out in tree_leaves(result))]:
        for weight in viewed:
            widen(weight)
        return func(*args, **kwargs)
    return result
