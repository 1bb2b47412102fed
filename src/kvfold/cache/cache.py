"""`kvfold.Cache`."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from kvfold.cache.alignment import align, starts_over
from kvfold.cache.contents import Contents, Pending
from kvfold.cache.forward import ForwardPass
from kvfold.errors import CacheFullError, ContextLengthError, InputError
from kvfold.kernels.choice import choose_kernel
from kvfold.models.probe import describe
from kvfold.models.routing import AttentionCall, NewTokens, RoutedCache
from kvfold.pages.indexing import Mask
from kvfold.parts import Part
from kvfold.recipe import Recipe
from kvfold.sizes import format_size, parse_size
from kvfold.stats import Stats

# Up to either of these, storing all layers of a pass at once costs little memory and saves much time.
_SHORT_PASS_TOKENS = 16
_SHORT_PASS_BYTES = 8 << 20
_MOST_DRAFTS = 512  # tokens that a speculative pass holds unpacked until its crop


class Cache(RoutedCache):
    """A packed, paged KV cache for `model.generate(..., cache=cache)` and `model(..., cache=cache)`.

    Args:
        model: A transformers decoder. It goes on working with ordinary caches.
        recipe: How tokens are stored, such as `"q4"`.
        max_bytes: A cap on `Stats.bytes`, as a number or a text such as `"64MiB"`. A forward pass that would exceed
            it raises `CacheFullError` and leaves the cache as it was.

    One cache serves one thread at a time. Its forks may run in other threads.
    """

    def __init__(
        self, model: torch.nn.Module, recipe: str | Part | Recipe = "exact", max_bytes: int | str | None = None
    ) -> None:
        self._recipe = Recipe.parse(recipe)
        self.max_bytes = max_bytes
        self._spec = describe(model)
        super().__init__(self._spec.windows)
        self._kernels = {shape.device: choose_kernel(shape.device) for shape in self._spec.layers.values()}
        self.reset()

    @property
    def recipe(self) -> Recipe:
        return self._recipe

    @property
    def max_bytes(self) -> int | None:
        """The cap in bytes. It can be changed, and then applies from the next pass."""
        return self._max_bytes

    @max_bytes.setter
    def max_bytes(self, size: int | str | None) -> None:
        self._max_bytes = None if size is None else parse_size(size, "max_bytes")

    def stats(self) -> Stats:
        contents, pending = self._contents, self._pending
        waiting = pending.valid.sum(1) if pending else np.zeros(1, np.int64)
        return Stats(
            tokens_seen=self.get_seq_length(),
            tokens_stored=contents.tokens_stored() + float(waiting.mean()),
            bytes=self._bytes,
            peak_bytes=self._peak_bytes,
            offloaded_bytes=0,
            bytes_16bit=contents.bytes_16bit(contents.timeline.live_counts + waiting),
            kernel="+".join(sorted({kernel.name for kernel in self._kernels.values()})),
        )

    def fork(self) -> Self:
        """An independent cache with the same tokens. The two share their pages until one writes to them."""
        self._check_intact()
        other = object.__new__(type(self))
        vars(other).update(vars(self), layers=[copy.copy(layer) for layer in self.layers], _pass=None, _announced=None)
        other._contents = self._contents.fork()
        other._peak_bytes = other._bytes
        return other

    def reset(self) -> None:
        """Empties the cache and frees its pages."""
        self._contents = Contents(self._spec, self._recipe, rows=1)
        self._pending: Pending | None = None
        self._pass: ForwardPass | None = None
        self._announced = None
        self._first_drafts: int | None = None
        self._peak_bytes = 0
        self._intact = True
        self.record_past = False

    def crop(self, tokens_to_remove: int) -> None:
        """`crop(-n)` removes the last n tokens."""
        count, seen = -int(tokens_to_remove), self.get_seq_length()
        if not 0 <= count <= seen:
            raise InputError(f"crop() takes minus the number of tokens to remove, from -{seen} to 0, not {-count}.")
        if count and count == seen:
            self._replace(Contents(self._spec, self._recipe, rows=1))
            return
        waiting = self._pending.valid.shape[1] if self._pending else 0
        if count > waiting:
            cropped = self._contents.fork()
            cropped.crop(count - waiting)
            self._replace(cropped)
        elif self._pending:
            self._pending = self._pending.first(waiting - count)
            self._store_pending()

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
        self._check_room(selected.nbytes)
        self._replace(selected)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self._contents.timeline.rows).repeat_interleave(max(repeats, 0)))

    def activate_past_recording(self, **kwargs: Any) -> None:
        """From now on, each pass waits unpacked for its `crop`. A pass that gets none ends that."""
        self._store_pending()
        self.record_past = True
        self._first_drafts = kwargs.get("recurrent_states_to_keep")

    def is_recording_past(self, layer_idx: int = 0) -> bool:
        return self.record_past

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._contents.timeline.length + (self._pending.valid.shape[1] if self._pending else 0)

    @property
    def batch_size(self) -> int:
        return self._contents.timeline.rows if self.get_seq_length() else -1

    @property
    def is_initialized(self) -> bool:
        return self.get_seq_length() > 0

    def __bool__(self) -> bool:
        # Phi-3's generate() replaces a truthy cache when the text passes a set length, even an empty one.
        limit, seen = self._spec.restart_length, self.get_seq_length()
        if limit is None or seen > limit:
            return True
        if seen and self._spec.needs_restart:
            self._may_be_replaced(limit)
            return True
        return False

    def __copy__(self) -> Self:
        return self.fork()

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self.fork()

    def __reduce__(self) -> NoReturn:
        raise InputError("A kvfold cache cannot be pickled. To copy it, call fork().")

    def __repr__(self) -> str:
        return f"<kvfold.Cache {self._recipe}: {self.get_seq_length()} tokens in {format_size(self._bytes)}>"

    @property
    def _bytes(self) -> int:
        return self._contents.nbytes + (self._pending.nbytes if self._pending else 0)

    def _announce(self, tokens: NewTokens) -> None:
        super()._announce(tokens)
        self._pass = None  # of a pass that failed halfway

    def _attend(self, call: AttentionCall) -> Tensor:
        try:
            if self._pass is None:
                self._pass = self._begin(call)
            output = self._pass.attend(call)
        except BaseException:
            self._pass = self._announced = None
            raise
        if self._pass.is_finished:
            finished, self._pass, self._announced, self._first_drafts = self._pass, None, None, None
            self._contents, self._pending = finished.finish()
            if not self.record_past:
                self._store_pending()
            self._peak_bytes = max(self._peak_bytes, self._bytes)
        return output

    def _begin(self, call: AttentionCall) -> ForwardPass:
        tokens = self._announced
        assert tokens is not None, "update() refuses a pass that was not announced"
        if call.module is not self._spec.first_attention():
            raise InputError("This cache was built for another model. Build a new cache for this one.")
        call.check()
        if self._pending:
            self.record_past = False  # assisted generate() leaves it on when it returns
        self._store_pending()
        contents, positions = self._contents, call.positions
        if starts_over(contents.timeline.length, tokens, positions, assisted=self._first_drafts is not None):
            warnings.warn(
                "generate() is feeding the cached tokens again, so the cache starts over. It does so when the cache "
                "holds the whole prompt (call crop(-1) first), and when assisted decoding begins.",
                stacklevel=2,
            )
            contents = Contents(self._spec, self._recipe, tokens.rows)
        contents, valid = align(contents, tokens, positions)

        drafts = 0
        if self.record_past:
            drafts = min(tokens.count, _MOST_DRAFTS if self._first_drafts is None else max(self._first_drafts, 1))
        certain = tokens.count - drafts
        self._check_context(contents, valid[:, :certain])
        if self._max_bytes is not None:
            self._check_room(contents.bytes_after(valid, certain) + contents.unpacked_bytes(drafts))
        short = tokens.count <= _SHORT_PASS_TOKENS or contents.unpacked_bytes(tokens.count) <= _SHORT_PASS_BYTES
        deferred = drafts or (tokens.count if short else 0)
        return ForwardPass(self._spec, contents, self._kernels, valid, deferred)

    def _check_context(self, contents: Contents, prompt: Mask) -> None:
        limit = self._spec.context_length
        # A reply may run past the limit, as with any cache: stopping it would lose what has been generated.
        if limit is None or prompt.shape[1] <= 1:
            return
        length = int((contents.timeline.live_counts + prompt.sum(1)).max())
        if length > limit:
            raise ContextLengthError(
                f"The prompt reaches {length:,} tokens, but the model's context is {limit:,}. Shorten it, or raise "
                "model.config.max_position_embeddings before building the cache."
            )

    def _check_room(self, needed: int) -> None:
        if self._max_bytes is not None and needed > self._max_bytes:
            raise CacheFullError(
                f"The cache would grow to {format_size(needed)} ({needed:,} bytes), past max_bytes of "
                f"{format_size(self._max_bytes)}. Raise max_bytes, use a smaller format than {self._recipe}, "
                "or shorten the text."
            )

    def _replace(self, contents: Contents) -> None:
        self._check_intact()
        self._contents, self._pending = contents, None
        self._peak_bytes = max(self._peak_bytes, self._bytes)

    def _store_pending(self) -> None:
        self._check_intact()
        if self._pending:
            # The one change made in place, since a fork for each token would copy every window page.
            self._intact = False
            self._contents.store_pending(self._pending)
            self._intact = True
            self._replace(self._contents)

    def _check_intact(self) -> None:
        if not self._intact:
            raise InputError("The cache was interrupted while it was storing tokens. Call reset(), or use a new one.")
