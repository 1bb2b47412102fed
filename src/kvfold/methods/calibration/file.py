"""`kvfold.Calibration`, and its file. docs/reference/formats.md lists the tensors."""

import functools
import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import xxhash
from torch import Tensor

from kvfold.methods.recipe import Recipe
from kvfold.models.identity.fingerprint import configuration_of, fingerprint, state_of
from kvfold.models.probe import name_of
from kvfold.models.weights.narrow import stored as stored_tensor
from kvfold.models.weights.quantized import QuantizedWeight, is_quantized
from kvfold.utils import archive
from kvfold.utils.archive import Archive, Array
from kvfold.utils.errors import DamagedError, InputError, RecipeError
from kvfold.utils.paths import PathName, checked_path, replacing

_SKETCHED_NUMBERS = 32
_SKETCH_TOLERANCE = 0.02  # several times the rounding of bfloat16
_ROUNDING_LEVELS = 5  # a code of b bits is off by about 1.3 / 2**b of its row's spread, and by more after GPTQ


def sketch_of(model: torch.nn.Module) -> Array:
    """Return a few numbers of every weight, by which the same model is known in another dtype, or quantised."""
    return sketch_by((weight.numel(), functools.partial(_take, weight)) for weight in _sketched_weights(model))


def _sketched_weights(model: torch.nn.Module) -> list[Tensor]:
    weights = (
        weight if isinstance(weight, QuantizedWeight) else stored_tensor(weight) for weight in model.parameters()
    )
    floats = (weight for weight in weights if weight.is_floating_point() and weight.numel() and not weight.is_meta)
    return [weight for weight in floats if isinstance(weight, QuantizedWeight) or type(weight.data) is Tensor]


def _take(weight: Tensor, indices: Tensor) -> Tensor:
    if not isinstance(weight, QuantizedWeight):
        return weight.detach().take(indices.to(weight.device))
    return _rows_at(weight, indices).gather(1, indices[:, None] % weight.shape[-1])[:, 0]


def _rows_at(weight: QuantizedWeight, indices: Tensor) -> Tensor:
    """Return the row that holds each flat index, without widening the whole matrix."""
    matrices, outputs = weight.matrices(), weight.shape[-2]
    return torch.stack([matrices[row // outputs].rows(row % outputs) for row in indices // weight.shape[-1]])


def _rounding_of(model: torch.nn.Module) -> Array:
    """Return how far quantising may have moved each row of the sketch. That follows the size of the weights' rows."""
    distances = np.zeros(len(weights := _sketched_weights(model)), np.float32)
    for index, weight in enumerate(weights):
        if isinstance(weight, QuantizedWeight):
            rows = _rows_at(weight, _sketched_indices(weight.numel()))
            distances[index] = _ROUNDING_LEVELS * float(rows.square().mean(1).sum().sqrt()) / 2**weight.format.code_bits
    return distances


def _sketched_indices(size: int) -> Tensor:
    return torch.arange(_SKETCHED_NUMBERS) * size // _SKETCHED_NUMBERS


def sketch_by(samplers: Iterable[tuple[int, Callable[[Tensor], Tensor]]]) -> Array:
    """As `sketch_of`, from each weight's size and a function that gives its numbers at some indices."""
    rows = [take(_sketched_indices(size)) for size, take in samplers if size]
    return np.array([row.float().cpu().numpy() for row in rows], np.float32).reshape(-1, _SKETCHED_NUMBERS)


class Calibration:
    """What `kvfold.calibrate` has fitted to one model. Give it, or its file, to a cache as `calibration`."""

    def __init__(self, about: Mapping[str, Any], arrays: Mapping[str, Array], name: str = "The calibration") -> None:
        self.about, self.arrays, self._name = dict(about), dict(arrays), name
        self._checked_state: object = None
        self._digests: dict[tuple[str, ...], str] = {}
        self.groupings: dict[Recipe, tuple[object, Any]] = {}
        """What caches have built from it, so that they share those tensors."""

    @property
    def parts(self) -> list[str]:
        """The methods that it serves. Options that are left out may have any value."""
        return list(self.about["parts"])

    @property
    def tokens(self) -> int:
        """How many tokens the calibration was fitted on."""
        return int(self.about["tokens"])

    def save(self, path: PathName) -> None:
        with replacing(checked_path(path, "The file")) as file:
            archive.write(file, "calibration", self.about, self.arrays)

    @classmethod
    def load(cls, path: PathName) -> Self:
        try:
            stored = Archive.of_path(checked_path(path, "calibration"))
            if stored.kind != "calibration":
                raise InputError(f"{path} is a stored cache, not a calibration. Make one with kvfold calibrate.")
            for field, kind in (("model", str), ("fingerprint", dict), ("parts", list)):
                stored.field(field, kind)
            arrays = {name: stored.read_any(name, "F32") for name in stored.names}
        except OSError as error:
            raise InputError(f"Cannot read the calibration {path}: {error.strerror}.") from None
        stored.require(
            "sketch" in arrays and all(np.isfinite(array).all() for array in arrays.values()), "it is incomplete"
        )
        return cls(stored.about, arrays, str(path))

    def digest(self, recipe: Recipe) -> str:
        """Return a hash of the tensors that the recipe uses, since its pages can be read only with those."""
        if (prefixes := tuple(f"{key}/" for key in recipe.calibrated_as)) not in self._digests:
            digest = xxhash.xxh3_128()
            for name in sorted(name for name in self.arrays if name.startswith(prefixes)):
                digest.update(json.dumps([name, self.arrays[name].shape]).encode())
                digest.update(self.arrays[name].ravel().data)
            self._digests[prefixes] = digest.hexdigest()
        return self._digests[prefixes]

    def tensor(self, key: str, layer: int, name: str, device: torch.device, *shape: int | None) -> Tensor:
        """Return one fitted tensor, which must not be written to. On a CPU it shares the calibration's memory.

        Raises DamagedError unless it has this shape, in which None matches any size.
        """
        array = self.arrays.get(full := f"{key}/{layer}.{name}")
        fits = array is not None and array.ndim == len(shape)
        if (
            array is None
            or not fits
            or any(wanted not in (None, size) for wanted, size in zip(shape, array.shape, strict=True))
        ):
            raise DamagedError(f"{self._name} is damaged: {full} is missing, or has the wrong shape.")
        return torch.as_tensor(array, device=device)

    def check(self, model: torch.nn.Module, recipe: Recipe) -> None:
        """Raise unless it was made for this model, and for all that the recipe needs."""
        if (state := state_of(model)) != self._checked_state:
            if not self._is_for(model):
                raise self._foreign(model, recipe)
            self._checked_state = state
        if missing := [key for key in recipe.needed_calibration if key not in self.parts]:
            raise RecipeError(
                f"{self._name} is for {', '.join(map(str, self.parts))}, and not for {missing[0]}. "
                f"Make one that is: {recipe.calibrating_command(name_of(model))}"
            )

    def _is_for(self, model: torch.nn.Module) -> bool:
        current, stored = fingerprint(model), self.about["fingerprint"]
        if current["configuration"] == stored.get("configuration") and is_quantized(model):
            return current["weights"] == stored.get("weights") or self._has_sketch(
                sketch_of(model), _rounding_of(model)
            )
        if current["dtype"] == stored.get("dtype") or current["configuration"] != stored.get("configuration"):
            return all(current[field] == stored.get(field) for field in ("weights", "configuration", "dtype"))
        return self._has_sketch(sketch_of(model))

    def accept_by_sketch(self, model: torch.nn.Module, recipe: Recipe, sketch: Array) -> None:
        """Check a model by its sketch, because its weights are not in memory to be hashed."""
        if self.about["fingerprint"].get("configuration") != configuration_of(model) or not self._has_sketch(sketch):
            raise self._foreign(model, recipe)
        self._checked_state = state_of(model)

    def _foreign(self, model: torch.nn.Module, recipe: Recipe) -> InputError:
        return InputError(
            f"{self._name} was made for another model ({self.about['model'][:200]}), or other weights. "
            f"Make one for this one, with the same --weights: {recipe.calibrating_command(name_of(model))}"
        )

    def _has_sketch(self, sketch: Array, rounding: Array | float = 0) -> bool:
        expected = self.arrays["sketch"]
        if sketch.shape != expected.shape:
            return False
        allowed = _SKETCH_TOLERANCE * np.linalg.norm(expected, axis=1) + rounding + 1e-6
        return bool((np.linalg.norm(sketch - expected, axis=1) <= allowed).all())

    def __repr__(self) -> str:
        return f"<kvfold.Calibration of {self.about['model']} for {', '.join(map(str, self.parts))}>"


Calibrated = Calibration | PathName | None


def opened(given: Calibrated) -> Calibration | None:
    if given is not None and not isinstance(given, Calibration | str | os.PathLike):
        raise InputError(f"calibration must be a path or a kvfold.Calibration, not {type(given).__name__}.")
    return given if given is None or isinstance(given, Calibration) else Calibration.load(Path(given))


def calibration_for(model: torch.nn.Module, recipe: Recipe, given: Calibrated) -> Calibration | None:
    """Return the checked calibration, or None if the recipe uses nothing in it."""
    calibration = opened(given)
    if calibration:
        calibration.check(model, recipe)
    else:
        recipe.check_uncalibrated(name_of(model))
    return calibration if calibration and any(key in calibration.parts for key in recipe.calibrated_as) else None
