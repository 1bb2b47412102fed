"""The formats of quantised weights, and which matrix gets which. It imports no torch, so that `plan` can use it."""

import os
from dataclasses import dataclass
from pathlib import Path

from kvfold.utils.errors import InputError, suggest

TILE_OUTPUTS = 16
GROUP_INPUTS = 32
MAX_FEATURES = 1 << 20

_SUPER_GROUPS = 8
_CODE_BITS = {"q8_0": 8, "q4_0": 4, "q4_k": 4, "q5_k": 5, "q6_k": 6}


@dataclass(frozen=True)
class WeightFormat:
    """How a matrix is stored. csrc/weights/format.hpp has the layout."""

    name: str
    """The GGUF type whose values it holds exactly, in lower case."""
    is_rotated: bool = False
    """Whether each group of inputs went through a Hadamard transform before it was rounded."""

    def __post_init__(self) -> None:
        if self.name not in _CODE_BITS:
            raise ValueError(f"there is no weight format {self.name!r}")

    @property
    def code_bits(self) -> int:
        return _CODE_BITS[self.name]

    def tiles_shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        """Return the number of tiles of a matrix, and the bytes of each."""
        groups = inputs // GROUP_INPUTS
        factor_bytes = 4 * -(-groups // _SUPER_GROUPS) if self.name.endswith("_k") else 0
        row_bytes = groups * (2 + GROUP_INPUTS * _CODE_BITS[self.name] // 8) + factor_bytes
        return -(-outputs // TILE_OUTPUTS), row_bytes * TILE_OUTPUTS

    def nbytes(self, outputs: int, inputs: int) -> int:
        tiles, tile_bytes = self.tiles_shape(outputs, inputs)
        return tiles * tile_bytes


@dataclass(frozen=True)
class WeightScheme:
    """What `weights="q4"` means for each matrix of a model."""

    name: str
    linear: WeightFormat
    vocabulary: WeightFormat
    """For the embedding and the head. No later layer averages out the head's error, so it gets more bits."""

    def format_of(self, role: str) -> WeightFormat:
        return self.vocabulary if role == "vocabulary" else self.linear


SCHEMES = {
    "q8": WeightScheme("q8", WeightFormat("q8_0", True), WeightFormat("q8_0", True)),
    "q4": WeightScheme("q4", WeightFormat("q4_k", True), WeightFormat("q6_k", True)),
}
LOSSLESS = "lossless"
FILE_KIND = "weights"

WeightsOption = str | os.PathLike[str] | None
"""What `weights=` takes: "lossless" or None, a scheme's name, or a file that `kvfold calibrate` wrote."""


def fits_tiles(outputs: int, inputs: int) -> bool:
    return 0 < outputs <= MAX_FEATURES and 0 < inputs <= MAX_FEATURES and inputs % GROUP_INPUTS == 0


def parse_weights(weights: object) -> WeightScheme | Path | None:
    """Return the scheme or the file that `weights=` names, or None for the checkpoint's own weights."""
    if weights is None or (name := str(weights).strip().lower()) == LOSSLESS:
        return None
    if isinstance(weights, str) and name in SCHEMES:
        return SCHEMES[name]
    if isinstance(weights, str | os.PathLike) and os.path.isfile(path := os.path.expanduser(weights)):
        return Path(path)
    raise InputError(
        f"The weights must be {LOSSLESS}, q8, q4 or a file that kvfold calibrate wrote, and {str(weights)!r} is none "
        f"of these. {suggest(name, [LOSSLESS, *SCHEMES])}"
    )


def scheme_of(weights: WeightScheme | Path | None) -> WeightScheme | None:
    """Return the scheme, which a file names in its header. Raises InputError for a file that holds no weights."""
    if not isinstance(weights, Path):
        return weights
    if weights.suffix.lower() == ".gguf":
        raise InputError(f"{weights} is a whole model. Name it as the model, and not as its weights.")
    from kvfold.utils.archive import Archive  # here, so that `kvfold --help` does not wait for NumPy

    try:
        file = Archive.of_path(weights)
    except OSError as error:
        raise InputError(f"Cannot read the weights {weights}: {error.strerror}.") from None
    if file.kind != FILE_KIND:
        raise InputError(f"{weights} holds a {file.kind!s:.40}, not weights. Write those with kvfold calibrate.")
    if (name := file.field("scheme", str)) not in SCHEMES:
        raise InputError(f"{weights} holds {name:.40} weights, which this kvfold does not know. Upgrade kvfold.")
    return SCHEMES[name]


def weights_name(weights: WeightScheme | Path | None) -> str:
    """Return the text that `parse_weights` reads as these weights."""
    if isinstance(weights, Path):
        return str(weights.absolute() if str(weights).lower() in (LOSSLESS, *SCHEMES) else weights)
    return weights.name if weights else LOSSLESS


def describe_weights(name: str) -> str:
    """Return the words for a `weights_name` in a report."""
    return "its own weights" if name == LOSSLESS else f"{name} weights" if name in SCHEMES else f"the weights in {name}"


def check_no_load_options(**options: object) -> None:
    """Raise InputError if an option that says how to load a model is given with a model that is loaded."""
    for name, value in options.items():
        if value is not None:
            raise InputError(f"{name}= is for a model that is given by its name. Pass it to kvfold.load_model instead.")
