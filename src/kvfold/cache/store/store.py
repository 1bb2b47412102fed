"""`kvfold.Store`."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import numpy as np
import torch

from kvfold.cache.blending.matching import is_worth_blending, outside
from kvfold.cache.blending.prefill import blend_into
from kvfold.cache.blending.sources import LoadedPassage
from kvfold.cache.cache import Cache
from kvfold.cache.padding import PADDING
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.cache.provenance import TokenLog, are_ids
from kvfold.cache.serialization import unchanged_identity
from kvfold.cache.store.backend import StoreBackend
from kvfold.cache.store.chains import AnchoredChain, Ids
from kvfold.cache.store.disk import DiskTier
from kvfold.cache.store.hierarchy import Hierarchy
from kvfold.cache.store.loading import Match
from kvfold.cache.store.passages import load_passage
from kvfold.cache.store.remote import RedisTier
from kvfold.cache.store.store_keys import InputIds, Salt, StoreKeys, checked_ids, digest_of
from kvfold.cache.store.tier import RamTier, Tier, TierError
from kvfold.methods.base import Method
from kvfold.methods.calibration.file import Calibrated
from kvfold.methods.recipe import Recipe
from kvfold.models.identity.fingerprint import ModelIdentity, identify
from kvfold.models.probe import find_models
from kvfold.paging.spill_dirs import SpillDirs
from kvfold.utils.errors import InputError, StoreWarning
from kvfold.utils.paths import PathName, cache_directory, checked_path
from kvfold.utils.sizes import parse_size
from kvfold.utils.stats import StoreStats

Size = int | str | None


class Store:
    """Keeps the caches of texts that have been prefilled, so that no prefix is prefilled twice.

    Args:
        ram: The size of a tier in this process.
        disk: A directory, which processes may share. With no tier named, one in the user's cache directory.
        disk_bytes: Its cap. The directory remembers it, and starts with 10 GiB.
        redis: The URL of a Redis or Valkey server.
        redis_bytes: The cap there. The server remembers it, and starts with 1 GiB.

    Threads may share a store.
    """

    def __init__(
        self,
        *,
        ram: Size = None,
        disk: PathName | None = None,
        disk_bytes: Size = None,
        redis: str | None = None,
        redis_bytes: Size = None,
    ) -> None:
        sizes = {"ram": ram, "disk_bytes": disk_bytes, "redis_bytes": redis_bytes}
        ram_cap, disk_cap, redis_cap = (
            None if size is None else parse_size(size, name) for name, size in sizes.items()
        )
        if redis_cap and redis is None:
            raise InputError("redis_bytes needs the server's URL, as redis.")
        remote = [] if redis is None else [RedisTier(redis, redis_cap)]
        tiers: list[Tier] = [RamTier(ram_cap)] if ram_cap else []
        if disk is not None or disk_cap or not (tiers or remote):
            tiers.append(
                DiskTier(
                    checked_path(cache_directory() / "store" if disk is None else disk, "disk").absolute(), disk_cap
                )
            )
        self.tiers = Hierarchy([*tiers, *remote])
        self.backend = StoreBackend(self.tiers)
        self._process: int | None = os.getpid()
        for level in self.tiers.levels:
            if isinstance(level.tier, DiskTier):
                try:
                    level.tier.used_bytes()
                except TierError as error:
                    if not error.is_passing:
                        raise InputError(f"Cannot keep a store in {level.tier.where}: {error}.") from None
                    level.fail("read", str(error))

    def check_open(self) -> None:
        if self._process != os.getpid():
            state = "is closed" if self._process is None else "belongs to another process"
            raise InputError(f"This store {state}. Make a new one on the same tiers.")

    def open(
        self,
        model: torch.nn.Module,
        recipe: str | Method | Recipe,
        input_ids: InputIds,
        *,
        salt: Salt = None,
        max_bytes: Size = None,
        spill_dirs: SpillDirs = None,
        calibration: Calibrated = None,
        dropped: Salt = None,
        by_layer: bool = False,
        prefix_only: bool = False,
    ) -> Cache:
        """Return a cache that holds the longest stored prefix of the ids, which may be empty and never has the last id.

        For a batch it is a prefix that all rows have. Only texts with the same `salt` are shared. `dropped` also
        accepts a shifted cache that was put with the same. With `by_layer`, it returns at once, and the first pass
        waits for each layer and raises `DamagedError` if one is damaged.

        With the recipe `blend`, a single prompt is then blended up to its last stored passage, unless `prefix_only`.
        """
        self.check_open()
        rows, salt_digest = checked_ids(input_ids), digest_of(salt, "salt")
        cache = Cache(model, recipe, max_bytes, spill_dirs=spill_dirs, calibration=calibration)
        cache.state.expect_prompt(*rows.shape)
        identity = identify(model)
        store_keys, differing = _store_keys(cache, salt_digest, identity), np.flatnonzero((rows != rows[0]).any(0))
        # One token more than the rows have in common, as the last is never loaded.
        ids = rows[0, : differing[0] + 1] if len(differing) else rows[0]
        matches = [
            self.backend.match(store_keys, ids, rows.shape[1], dropped_digest)
            for dropped_digest in dict.fromkeys(["", digest_of(dropped, "dropped")])
        ]
        best = max(matches, key=lambda match: match.tokens)
        least, computed = max(store_keys.least_tokens(rows.shape[1]), 1), 0
        if isinstance(best.chain, AnchoredChain) and least == 1 and best is matches[0]:
            matches[0], computed = self._fill_gaps(cache, identity, store_keys, best, rows.shape[1])
            best = matches[0]
        kv_cache, tier = self.backend.load(cache.state.empty, best, least, by_layer=by_layer)
        if kv_cache:
            _adopt(cache, kv_cache, ids, identity, is_shifted=best is not matches[0])
        cache.state.salt = salt_digest
        self.backend.count_lookup(rows.shape[1], max(cache.get_seq_length() - computed, 0), tier)
        if cache.recipe.blend and len(rows) == 1 and not prefix_only:
            blend_into(cache.state, ids, self.passages(cache, ids, identity=identity))
        return cache

    def passages(
        self, cache: Cache, prompt: Ids, held: Sequence[LoadedPassage] = (), identity: ModelIdentity | None = None
    ) -> list[LoadedPassage]:
        """Load the passages of a prompt that neither the cache nor the `held` ones cover, if a blend is worth it."""
        begin, chain = cache.get_seq_length(), _store_keys(cache, cache.state.salt, identity).chain(prompt, len(prompt))
        found = outside(self.backend.find_passages(chain, begin), (passage.span for passage in held))
        if not is_worth_blending(sum(map(len, found)) + sum(map(len, held)), len(prompt) - begin):
            return []
        empties = [cache.state.empty(1) for _ in found]
        load, kv_config = functools.partial(load_passage, self.tiers, chain), cache.state.kv_config
        if kv_config.block_coder or kv_config.spec.is_on_gpu:  # decoding has its own threads, and a GPU its stream
            return list(filter(None, map(load, found, empties)))
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:  # reading and copying release the GIL
            return list(filter(None, threads.map(load, found, empties)))

    def _fill_gaps(
        self, empty: Cache, identity: ModelIdentity, store_keys: StoreKeys, match: Match, length: int
    ) -> tuple[Match, int]:
        """Prefill and store the gaps before stored blocks.

        Returns the new match, and how many tokens were prefilled.
        """
        chain, computed = match.chain, 0
        present = self.tiers.present(chain.blocks)
        while later := [block for block in range(match.blocks, len(chain.blocks)) if chain.blocks[block] in present]:
            # The gap's last pages are packed only once they have left the residual buffer.
            end = chain.tokens_in(later[0]) + store_keys.shape.most_waiting
            if not match.tokens < end < chain.tokens_in(later[-1]):
                break
            cache, (kv_cache, _) = empty.fork(), self.backend.load(empty.state.empty, match, 1)
            if kv_cache:
                _adopt(cache, kv_cache, chain.ids, identity, is_shifted=False)
            begin = cache.get_seq_length()
            gap = torch.tensor(chain.ids[None, begin:end], device=find_models(cache.state.model)[0].device)
            cache.feed(gap, np.ones(gap.shape, bool), following=length - begin - gap.shape[1])
            self.backend.put_row(store_keys, cache.state.snapshot(), chain.ids[:end], length, "")
            computed, before, match = (
                computed + end - begin,
                match,
                self.backend.match(store_keys, chain.ids, length, ""),
            )
            if match.tokens <= before.tokens:
                break
        return match, computed

    def put(
        self, cache: Cache, input_ids: InputIds, *, salt: Salt = None, dropped: Salt = None, name: str | None = None
    ) -> None:
        """Store, in the background, the tokens that the cache has seen. The cache may go on being used.

        The ids must begin with those tokens, padding included, as `generate`'s output does. A cache from `open` keeps
        its salt. A shifted cache needs `dropped`: the text that was cut from it, or anything that identifies that.
        `kvfold store ls` shows the text under its `name`.
        """
        self.check_open()
        if not isinstance(name, str | None):
            raise InputError(f"name must be a text, not {type(name).__name__}.")
        if not isinstance(cache, Cache):
            raise InputError(f"put() takes a kvfold.Cache, not {type(cache).__name__}.")
        rows, salt_digest = checked_ids(input_ids), digest_of(salt, "salt")
        if salt_digest and cache.state.salt not in ("", salt_digest):
            raise InputError("This cache was opened with another salt.")
        kv_cache = cache.state.snapshot()
        if not kv_cache.padding_mask.length:
            return
        _check_ids(kv_cache, rows)
        dropped_digest = digest_of(dropped, "dropped") if kv_cache.provenance.is_shifted else ""
        if kv_cache.provenance.is_shifted and not dropped_digest:
            raise InputError("A shifted cache still reflects the text that it has dropped. Pass that text as dropped.")
        identity = unchanged_identity(cache.state.model, kv_cache)
        if identity != kv_cache.provenance.model:
            message = "The model's hooks, or the values they use, changed after this cache began. It is not stored."
            warnings.warn(message, StoreWarning, stacklevel=2)
            return
        store_keys = _store_keys(cache, salt_digest or cache.state.salt, identity)
        store_keys = store_keys.named(name) if name else store_keys
        marks = kv_cache.padding_mask.all_marks()
        for index, ids in enumerate(rows):
            row = index * len(marks) // len(rows)
            row_ids = ids[: marks.shape[1]][marks[row, : len(ids)] != PADDING]
            if len(row_ids):
                self.backend.put_row(
                    store_keys,
                    kv_cache.select(np.array([row])),
                    row_ids,
                    int((marks[row] != PADDING).sum()),
                    dropped_digest,
                )

    def holds(self, cache: Cache, texts: Iterable[list[int]]) -> list[bool]:
        """Return whether the tiers list all of each text, for caches like this one. It reads no entry."""
        store_keys = _store_keys(cache, cache.state.salt)
        prompts = (np.array([*ids, 0]) for ids in texts)  # a prompt's last token is never matched
        return [self.backend.match(store_keys, ids, len(ids), "").tokens >= len(ids) - 1 for ids in prompts]

    def prefetch(
        self,
        model: torch.nn.Module,
        recipe: str | Method | Recipe,
        jobs: Iterable[InputIds],
        *,
        salt: Salt = None,
        max_bytes: Size = None,
        calibration: Calibrated = None,
    ) -> None:
        """Tell the store the ids of the jobs that are coming, in order, in place of any earlier queue.

        In the background their entries move to the nearest tier. They are evicted last, from the queue's end.
        """
        self.check_open()
        listed = list(jobs) if isinstance(jobs, Iterable) else [jobs]
        is_one_text = bool(listed) and all(
            isinstance(job, int | np.integer | torch.Tensor) and not np.ndim(job) for job in listed
        )
        texts = [ids for job in ([listed] if is_one_text else listed) for ids in checked_ids(job)]
        cache = Cache(model, recipe, max_bytes, calibration=calibration)
        cache.state.expect_prompt(1, len(texts[0]) if texts else 1)
        store_keys = _store_keys(cache, digest_of(salt, "salt"))
        self.backend.expect([store_keys.chain(ids, len(ids)) for ids in texts], store_keys.shape)

    def stats(self) -> StoreStats:
        """Return this object's hits and misses, and how full its tiers are."""
        self.check_open()
        counts, levels = self.tiers.counts.copy(), self.tiers.levels
        hits = {level.tier.name: counts[f"{level.tier.name}_hits"] for level in levels}
        return StoreStats(
            hits=sum(hits.values()),
            misses=counts["lookups"] - sum(hits.values()),
            asked_tokens=counts["asked_tokens"],
            hit_tokens=counts["hit_tokens"],
            damaged=counts["damaged"],
            failures=sum(level.failures for level in levels),
            hits_by_tier=hits,
            bytes_by_tier={level.tier.name: level.attempt("read", level.tier.used_bytes, 0) for level in levels},
        )

    def flush(self) -> None:
        """Wait for all background loads and writes."""
        self.check_open()
        self.backend.flush()

    def close(self) -> None:
        """Flush, and free the tier in RAM. Caches that were opened go on working."""
        if self._process == os.getpid():
            self.flush()
            self._process = None
            self.tiers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()


def _store_keys(cache: Cache, salt: str, identity: ModelIdentity | None = None) -> StoreKeys:
    return StoreKeys(cache.state.model, cache.state.empty(1), salt, identity, cache.state.limits)


def _adopt(cache: Cache, kv_cache: PagedKVCache, ids: Ids, identity: ModelIdentity, *, is_shifted: bool) -> None:
    """Put the loaded `kv_cache`, which holds a prefix of `ids`, into `cache`."""
    length = kv_cache.padding_mask.length
    kv_cache.provenance = dataclasses.replace(
        kv_cache.provenance,
        tokens=TokenLog.of(ids[None, :length].copy()),
        model=identity,
        is_shifted=is_shifted,
        has_long_rope=cache.state.spec.has_long_rope(length),
    )
    cache.state.adopt(kv_cache)


def _check_ids(kv_cache: PagedKVCache, ids: Ids) -> None:
    rows, length, has_beams = kv_cache.padding_mask.rows, kv_cache.padding_mask.length, kv_cache.provenance.has_beams
    # The best beams may have ended before the search did.
    if (rows != len(ids) or ids.shape[1] < length) and not (has_beams and rows >= len(ids)):
        raise InputError(
            f"The cache has seen {rows} rows of {length} tokens, but the ids are {len(ids)} of {ids.shape[1]}. "
            "Pass all the tokens that it has seen, such as generate()'s output."
        )
    seen = kv_cache.provenance.token_keys(length)[:, : ids.shape[1]]
    is_token = kv_cache.padding_mask.all_marks()[:, : ids.shape[1]] != PADDING
    is_compared = is_token & are_ids(seen)
    if has_beams:  # past their common prompt, the best beams need not be in these rows
        is_compared &= is_token.cumsum(1) <= kv_cache.provenance.cacheable_prefix_len[:, None]
    cached_rows = np.arange(len(ids)) * rows // len(ids)
    for row, column in np.argwhere(is_compared[cached_rows] & (seen[cached_rows] != ids[:, :length]))[:1]:
        raise InputError(
            f"These ids do not begin with the tokens that the cache has seen: token {column} of row {row} is "
            f"{ids[row, column]}, and the cache has {seen[cached_rows[row], column]}."
        )
