"""`kvfold.Cache`."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NoReturn, Self

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from kvfold.cache import saving
from kvfold.cache.alignment import align, checked_input
from kvfold.cache.blueprint import Blueprint
from kvfold.cache.contents import Contents
from kvfold.cache.ladder import Ladder
from kvfold.cache.limits import Limits
from kvfold.cache.replay import find_requests
from kvfold.cache.shifting import shifted
from kvfold.cache.snapshot import check_rows, describe_layouts, import_state
from kvfold.cache.timeline import LIVE
from kvfold.cache.tracking import TrackingCache
from kvfold.calibration.file import Calibrated
from kvfold.devices.memory import DeviceFullError
from kvfold.errors import CacheFullError, InputError, RecipeError, SpillError
from kvfold.eviction import KVzip
from kvfold.models.fingerprint import identify
from kvfold.models.hooks import install_hooks
from kvfold.models.probe import find_models
from kvfold.models.routing import NewTokens
from kvfold.pages.indexing import Mask
from kvfold.pages.layout import MAX_TOKENS
from kvfold.parts import Part
from kvfold.placement.directories import SpillDirs
from kvfold.places import PathName, checked_path
from kvfold.recipe import Recipe
from kvfold.sizes import format_size, parse_size
from kvfold.stats import Stats

_CHUNK_SIZE = 2048


class Cache(TrackingCache):
    """A packed, paged KV cache for `model.generate(..., cache=cache)` and `model(..., cache=cache)`.

    Args:
        model: A transformers decoder. It goes on working with ordinary caches.
        recipe: How tokens are stored, such as `"q4"` or `"h2o(budget=512)+q4"`.
        max_bytes: A cap on `Stats.bytes`, as a number or a text such as `"64MiB"`. A forward pass that would exceed
            it raises `CacheFullError` and leaves the cache as it was. With a scorer that has neither `budget` nor
            `keep`, it sets the budget instead, and `auto` steps down to smaller formats to stay within it.
        spill_dirs: A directory, or several, for the files of `recall` and `offload`. By default, one in the user's
            cache directory.
        calibration: The file from `kvfold calibrate`, or a `Calibration`, for the recipes that need one.
        per_prompt: Whether each `generate` call runs on a fork, and leaves this cache as it is. It is for `pipeline`.

    One cache serves one thread at a time. Its forks may run in other threads.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        recipe: str | Part | Recipe = "exact",
        max_bytes: int | str | None = None,
        *,
        spill_dirs: SpillDirs = None,
        calibration: Calibrated = None,
        per_prompt: bool = False,
    ) -> None:
        ladder = Ladder.of(model, recipe := Recipe.parse(recipe), spill_dirs)
        blueprint = ladder.stages[0] if ladder else Blueprint.of(model, recipe, spill_dirs, calibration)
        super().__init__(model, blueprint, ladder)
        self.max_bytes, self._per_prompt = max_bytes, per_prompt
        embedder = self._spec.embedder()
        assert embedder is not None
        install_hooks(find_models(model)[0], embedder)
        self._salt = ""  # a digest, from a store

    @property
    def recipe(self) -> Recipe:
        return (self._ladder or self._blueprint).recipe

    @property
    def max_bytes(self) -> int | None:
        """The cap in bytes. It can be changed, and then applies from the next pass."""
        return self._limits.max_bytes

    @max_bytes.setter
    def max_bytes(self, size: int | str | None) -> None:
        if self._ladder and size is None:
            raise RecipeError("auto needs a size to stay within. Give max_bytes, or --max-bytes, such as 64MiB.")
        limits = Limits(self._blueprint.recipe, None if size is None else parse_size(size, "max_bytes"))
        limits.check_feasible(self._contents)
        self._limits = limits

    def stats(self) -> Stats:
        contents, pending = self._contents, self._pending
        waiting = pending.valid.sum(1) if pending else np.zeros(1, np.int64)
        return Stats(
            tokens_seen=self.get_seq_length(),
            tokens_stored=contents.tokens_stored() + float(waiting.mean()),
            bytes=self._bytes,
            peak_bytes=self._peak_bytes,
            offloaded_bytes=contents.offloaded_bytes,
            bytes_16bit=contents.bytes_16bit(contents.timeline.live_counts + waiting),
            kernel=self._blueprint.kernel_name,
            recipe=str(self._blueprint.recipe),
        )

    def _expect(self, rows: int, tokens: int) -> None:
        """For an empty cache: with `auto`, goes to the stage that such a prompt will need."""
        if self._ladder:
            with contextlib.suppress(CacheFullError):  # the pass will say so
                prompt = np.ones((rows, tokens), bool)
                self._stand_at(self._ladder.choose(self._empty(rows), prompt, 0, self.max_bytes or 0))
            self._contents = self._empty(1)

    def _settled(self) -> Contents:
        """A copy with all tokens in its pages, which does not change when this cache does."""
        self._contents.wait_for(None)
        other = self.fork()
        other._store_pending()
        return other._contents

    def save(self, path: PathName) -> None:
        """Writes the whole cache to one safetensors file, which only its owner can read."""
        file = checked_path(path, "The file")
        saving.save(self._model, self.recipe, self._settled(), self.max_bytes, self._salt, file)

    @classmethod
    def load(
        cls,
        model: torch.nn.Module,
        path: PathName,
        *,
        max_bytes: int | str | None = None,
        spill_dirs: SpillDirs = None,
        calibration: Calibrated = None,
    ) -> Self:
        """The cache that `save` wrote, with its recipe, and its `max_bytes` unless another is given."""
        try:
            identity = identify(model)
            saved = saving.open_saved(model, identity, checked_path(path, "The file"))
            cap = saved.field("max_bytes", int) or None if max_bytes is None else max_bytes
            cache = cls(model, saved.field("recipe", str), cap, spill_dirs=spill_dirs, calibration=calibration)
            if cache._ladder:
                name = saved.field("stage", str)
                stages = [own for own in cache._ladder.stages if own.recipe == Recipe.parse(name)]
                saved.require(stages, "its stage is not one of auto's")
                cache._stand_at(stages[0])
                cache._contents = cache._empty(1)
            if saved.about.get("calibration", "") != cache._blueprint.calibration_digest:
                raise InputError(f"{path} was coded with another calibration, and can be read only with that one.")
            saved.require(
                saved.about.get("layouts") == describe_layouts(cache._contents), "its layouts are not its recipe's"
            )
            contents = cache._empty(check_rows(cache._blueprint, saved), saved.field("tokens", int, most=MAX_TOKENS))
            import_state(contents, saved)
            contents.origin = saving.restored_origin(contents, saved, identity)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        if cache._ladder and contents.nbytes > (cache.max_bytes or 0):
            contents = cache._stepped_down(cache._ladder, contents, np.ones((contents.timeline.rows, 0), bool))
        cache._adopt(contents)
        cache._salt = saved.field("salt", str)
        return cache

    @torch.no_grad()
    def shift(self, count: int, *, first: int = 4) -> None:
        """Drops the `count` tokens after the `first` ones, and moves the later ones back in position to follow on.

        Go on with ids from which the same tokens are cut. The result is close to reading those afresh, and not equal.
        """
        contents = self._settled()
        self._adopt(
            shifted(self._model, contents, self._empty(contents.timeline.rows, contents.timeline.length), first, count)
        )

    @torch.no_grad()
    def prefill(
        self,
        input_ids: Tensor | Sequence[int],
        attention_mask: Tensor | None = None,
        *,
        chunk_size: int = _CHUNK_SIZE,
        tokenizer: PreTrainedTokenizerBase | None = None,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        """Reads tokens that follow those already cached, in chunks, and compresses them.

        `attention_mask` covers only `input_ids`. `tokenizer` is for `kvzip`, which otherwise loads the model's own.
        """
        whole = find_models(self._model)[0]
        ids, valid = checked_input(input_ids, attention_mask, chunk_size, whole)
        self.record_past = False
        self._store_pending()
        if not isinstance(self.recipe.scorer, KVzip):
            self._read(ids, valid, chunk_size, on_progress)
            return
        uncut = self._fork_for_zip()
        uncut._read(ids, valid, chunk_size, lambda done, total: on_progress(done, 3 * total))
        uncut._zip(ids, valid, self._limits, find_requests(whole.name_or_path or "", tokenizer))
        on_progress(3 * ids.shape[1], 3 * ids.shape[1])
        self._take_over(uncut)

    @torch.no_grad()
    def _read_part(self, input_ids: Sequence[int], prompt: int) -> None:
        """The next tokens of a prompt of this length."""
        ids, valid = checked_input(input_ids, None, _CHUNK_SIZE, find_models(self._model)[0])
        self._read(ids, valid, _CHUNK_SIZE, lambda done, total: None, prompt - self.get_seq_length() - len(input_ids))

    def _read(
        self, ids: Tensor, valid: Mask, chunk_size: int, on_progress: Callable[[int, int], None], following: int = 0
    ) -> None:
        contents, _ = align(self._contents, NewTokens(len(ids), ids.shape[1], None), None)
        held, seen, spec = contents.timeline.live_counts, contents.timeline.length, self._spec
        if not self._blueprint.is_endless:
            self._check_context(contents, valid)
        mask = torch.from_numpy(np.hstack([contents.timeline.all_marks() == LIVE, valid])).to(ids.device)
        positions = torch.from_numpy(np.maximum(held[:, None] + valid.cumsum(1) - 1, 0)).to(ids.device)
        self._prompt_lengths = held + valid.sum(1) + following
        # A `longrope` model would prefill the earlier chunks again when one crosses its original length.
        limit = spec.restart_length if spec.needs_restart and spec.restart_length else math.inf
        least = int((positions.amax(0) < limit).sum()) + 1 if positions.max() >= limit else 0
        try:
            done = 0
            while done < ids.shape[1]:
                on_progress(done, ids.shape[1])
                size = chunk_size
                if self._blueprint.is_endless and spec.context_length:
                    size = min(size, max(spec.context_length - self._contents.longest_head, 2))
                chunk = slice(done, done := min(ids.shape[1], max(done + size, least)))
                inputs = {"attention_mask": mask[:, : seen + done], "position_ids": positions[:, chunk]}
                self._model(ids[:, chunk], **inputs, cache=self, use_cache=True, logits_to_keep=1)
            on_progress(done, done)
        except torch.OutOfMemoryError as error:  # in the model's own layers too
            raise DeviceFullError from error
        finally:
            self._prompt_lengths = None

    def crop(self, tokens_to_remove: int) -> None:
        """`crop(-n)` removes the last n tokens."""
        count, seen = -int(tokens_to_remove), self.get_seq_length()
        if not 0 <= count <= seen:
            raise InputError(f"crop() takes minus the number of tokens to remove, from -{seen} to 0, not {-count}.")
        if count and count == seen:
            self._replace(Contents(self._blueprint, rows=1))
            return
        waiting = self._pending.valid.shape[1] if self._pending else 0
        if count > waiting:
            cropped = self._contents.fork()
            cropped.crop(count - waiting)
            self._replace(cropped)
        elif self._pending:
            whole, self._pending = self._pending, self._pending.first(waiting - count)
            try:
                self._store_pending()
            except (InputError, SpillError, torch.OutOfMemoryError):
                self._pending = whole
                raise

    def batch_select_indices(self, indices: Tensor | Sequence[int]) -> None:
        """Keeps these rows of the batch, in this order. Repeated rows share their pages."""
        if not self.get_seq_length():
            return
        self._store_pending()
        wanted, rows = torch.as_tensor(indices).cpu().numpy(), self._contents.timeline.rows
        try:
            chosen = np.arange(rows)[wanted].reshape(-1)
        except IndexError:
            chosen = np.arange(0)
        if not len(chosen):
            raise InputError(f"Choose at least one of the cache's {rows} rows, and no others; got {wanted.tolist()}.")
        selected = self._contents.select(chosen)
        self._replace(self._limits.make_room(selected, 0, selected.timeline.nbytes))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)
        # Which beam's tokens a row has from here on, the search's output does not say.
        origin = self._contents.origin.plain_up_to(self._contents.timeline.live_counts)
        self._contents.origin = dataclasses.replace(origin, has_beams=True)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self._contents.timeline.rows).repeat_interleave(max(repeats, 0)))

    @property
    def batch_size(self) -> int:
        return self._contents.timeline.rows if self.get_seq_length() else -1

    @property
    def is_initialized(self) -> bool:
        return self.get_seq_length() > 0

    def __bool__(self) -> bool:
        # Phi-3's generate() replaces a truthy cache when the text passes a set length. We prefill again ourselves.
        return self._spec.restart_length is None or self.get_seq_length() > self._spec.restart_length

    def __copy__(self) -> Self:
        return self.fork()

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self.fork()

    def __reduce__(self) -> NoReturn:
        raise InputError("A kvfold cache cannot be pickled. To copy it, call fork().")

    def __repr__(self) -> str:
        return f"<kvfold.Cache {self.recipe}: {self.get_seq_length()} tokens in {format_size(self._bytes)}>"
