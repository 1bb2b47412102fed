"""`cache.save` and `Cache.load`."""

import dataclasses
from pathlib import Path

import torch

from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.cache.provenance import Provenance
from kvfold.cache.snapshot import describe_layouts, export_state
from kvfold.cache.token_log import TokenLog
from kvfold.methods.recipe import Recipe
from kvfold.models.identity.fingerprint import ModelIdentity, fingerprint, identify
from kvfold.models.probe import name_of
from kvfold.utils import archive
from kvfold.utils.archive import Archive
from kvfold.utils.errors import InputError
from kvfold.utils.paths import replacing

VERSION = 2
"""Version 1 had no `ids`, `long_rope` or `patches`."""

_DIFFERENCES = {"weights": "weights or adapters", "configuration": "configuration", "dtype": "dtype"}


def unchanged_identity(model: torch.nn.Module, kv_cache: PagedKVCache) -> ModelIdentity:
    """The model's identity now. Raises if other weights made these contents."""
    made_by, current = kv_cache.origin.model, identify(model)
    if made_by and kv_cache.padding_mask.length and made_by.content != current.content:
        raise InputError(
            "The model's weights, adapters or configuration have changed since this cache read its first token, so it "
            "would be stored under the wrong model. Store a cache before changing the model."
        )
    return current


def save(
    model: torch.nn.Module, recipe: Recipe, kv_cache: PagedKVCache, max_bytes: int | None, salt: str, path: Path
) -> None:
    identity, origin, stage = unchanged_identity(model, kv_cache), kv_cache.origin, kv_cache.kv_config.recipe
    made_by = origin.model or identity
    about = {
        "recipe": recipe.resolved(),
        **({} if stage == recipe else {"stage": stage.resolved()}),
        "model": name_of(model),
        "fingerprint": fingerprint(model, made_by),
        "patches": made_by.patch_code,
        "layouts": describe_layouts(kv_cache),
        "tokens": kv_cache.padding_mask.length,
        "shifted": origin.is_shifted,
        "long_rope": origin.has_long_rope,
        "max_bytes": max_bytes or 0,
        "salt": salt,
        **({"calibration": digest} if (digest := kv_cache.kv_config.calibration_digest) else {}),
    }
    tensors = {"ids": origin.token_keys(kv_cache.padding_mask.length), **export_state(kv_cache)}
    with replacing(path) as file:
        archive.write(file, "cache", about, tensors, VERSION)


def open_saved(model: torch.nn.Module, identity: ModelIdentity, path: Path) -> Archive:
    saved = Archive.of_path(path)
    if saved.kind == "calibration":
        raise InputError(f"{path} is a calibration, not a saved cache. Give it as calibration=.")
    if saved.kind != "cache":
        raise InputError(f"{path} is an entry of a store, not a saved cache. Use kvfold.Store on its directory.")
    found, own = saved.field("fingerprint", dict), fingerprint(model, identity)
    if differing := [words for part, words in _DIFFERENCES.items() if found.get(part) != own[part]]:
        # Another dtype always gives other weights too.
        what = f"dtype ({found.get('dtype')}, not {own['dtype']})" if "dtype" in differing else " and ".join(differing)
        raise InputError(
            f"{path} was made for another model ({saved.field('model', str)[:200]}): this one differs in its {what}."
        )
    if saved.version > 1 and saved.field("patches", str) != identity.patch_code:
        raise InputError(f"{path} was made with other hooks or patched code in the model. Load it with the same.")
    return saved


def restored_origin(kv_cache: PagedKVCache, saved: Archive, identity: ModelIdentity) -> Provenance:
    """For contents that have been read from the file."""
    origin, padding_mask = dataclasses.replace(kv_cache.origin, model=identity), kv_cache.padding_mask
    if saved.version == 1:  # without its ids, nothing shows which text it may be stored under
        is_long = kv_cache.kv_config.spec.has_long_rope(int(padding_mask.live_counts.max()))
        return dataclasses.replace(origin.cacheable_up_to(0), has_long_rope=is_long)
    if saved.about["fingerprint"].get("patches", "") != identity.patches:  # the same hooks, with other values
        origin = origin.cacheable_up_to(0)
    tokens = TokenLog.of(saved.read("ids", (padding_mask.rows, padding_mask.length), "I64").copy())
    return dataclasses.replace(origin, tokens=tokens, has_long_rope=saved.field("long_rope", bool))
