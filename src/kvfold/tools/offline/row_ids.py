"""The id of an output's row, which says what job wrote it. docs/reference/formats.md describes it. No torch."""

import datetime
import hashlib
import json
import re
from dataclasses import dataclass

from kvfold.models.weights.formats import LOSSLESS, SCHEMES
from kvfold.tools.offline.requests import BatchRequest

PREFIX = "batch_req_"
VERSION = 2
WEIGHTS_FILE = "file"

_VERSIONED = re.compile(rf"{PREFIX}v(\d{{1,9}})_(.+)_([0-9a-f]{{24}})")
_JOB = re.compile(r"(\d{8})_([a-z0-9]+)_([0-9a-f]{8})_([0-9a-f]{16})_([0-9a-f]{8})")
_USUAL_RECIPES = "q4", "f16", "exact", "q8"


def digest(digits: int, *parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:digits]


def request_digest(request: BatchRequest) -> str:
    return digest(24, request.custom_id, request.is_chat, request.body, request.line if request.problem else 0)


@dataclass(frozen=True)
class RowId:
    version: int
    job: str
    request: str

    @classmethod
    def parse(cls, text: object) -> "RowId | None":
        match = _VERSIONED.fullmatch(str(text))
        return cls(int(match[1]), match[2], match[3]) if match else None

    @property
    def date(self) -> datetime.date | None:
        """The date that the job gave the chat template. Version 1 does not say."""
        try:
            return datetime.date.fromisoformat(self.job[:8]) if self.version == VERSION else None
        except ValueError:
            return None


@dataclass(frozen=True)
class JobIdentity:
    """All that decides a job's results, beside its requests and its date."""

    dtype: str
    recipe: str
    calibration: str
    model: str
    """A digest of the model's weights and config."""
    text: str
    """A digest of the tokenizer, the chat template and the generation settings."""
    sampled_weights: str
    """The digest by which output files of version 1 identify the model."""
    weights: str = ""
    """A scheme's name, or `WEIGHTS_FILE` and a digest. It takes the place of the dtype, which is then float32."""

    def row_id(self, date: datetime.date, request: BatchRequest) -> str:
        job = date.isoformat().replace("-", ""), self.weights or self.dtype, digest(8, self.recipe, self.calibration)
        return "_".join((f"{PREFIX}v{VERSION}", *job, self.model, self.text, request_digest(request)))

    def mismatch(self, row: RowId) -> str:
        """Says why this job cannot have written the row, or returns an empty string."""
        if row.version > VERSION:
            return "a later kvfold wrote it"
        if row.version == 1 and self.weights:
            return _other_weights(LOSSLESS)
        if row.version == 1:
            recipes = {digest(12, self.sampled_weights, *pair): pair[0] for pair in self._candidates()}
            return self._other_recipe(recipes.get(row.job), "it is for another model, recipe or calibration")
        if not (match := _JOB.fullmatch(row.job)) or not row.date:
            return "it was not written by kvfold batch"
        _, dtype, recipe, model, text = match.groups()
        if (weights := dtype if dtype in SCHEMES or dtype.startswith(WEIGHTS_FILE) else "") != self.weights:
            return _other_weights(weights or LOSSLESS)
        if not weights and dtype != self.dtype:
            return f"it was begun in {dtype}, so pass --dtype {dtype} to go on with it"
        if model != self.model:
            return "it is for another model, or the model's weights or config have changed"
        if text != self.text:
            return "it is for another model, or the model's tokenizer, template or generation settings have changed"
        recipes = {digest(8, *pair): pair[0] for pair in self._candidates()}
        return self._other_recipe(recipes.get(recipe), "it is for another recipe or calibration")

    def _candidates(self) -> list[tuple[str, str]]:
        return [*((name, "") for name in _USUAL_RECIPES), (self.recipe, self.calibration)]

    def _other_recipe(self, recipe: str | None, unknown: str) -> str:
        if recipe is None:
            return unknown
        if recipe == self.recipe:
            return ""
        return f"it was begun with another recipe than {self.recipe}, so pass --recipe {recipe} to go on with it"


def _other_weights(weights: str) -> str:
    if weights.startswith(WEIGHTS_FILE):
        return "it was begun with the weights of another file, so pass that as --weights to go on with it"
    return f"it was begun with other weights, so pass --weights {weights} to go on with it"
