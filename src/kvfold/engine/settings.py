"""The options of `kvfold serve` that configure an engine, as plain values that can be sent to a replica."""

import contextlib
import inspect
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kvfold.engine.policies.settings import DEFAULT_POLICY
from kvfold.engine.sampling_params import DEFAULTABLE_OPTIONS
from kvfold.engine.speculation.options import DEFAULT_DRAFT
from kvfold.methods.recipe import DEFAULT_RECIPE
from kvfold.models.weights.formats import LOSSLESS
from kvfold.utils.errors import InputError

if TYPE_CHECKING:
    from kvfold.engine.engine import Engine

SWAP_BYTES = 4 << 30
SIZE_OPTIONS = "kv_memory", "disk_bytes", "redis_bytes", "swap_bytes"


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """Each field is named after its option of `kvfold serve`. One that `Engine` takes too is passed on by name."""

    model: str
    recipe: str = DEFAULT_RECIPE
    kv_memory: int | None = None
    store: str | None = None
    disk_bytes: int | None = None
    redis: str | None = field(default=None, repr=False)  # it may hold a password
    redis_bytes: int | None = None
    share_prefixes: bool = True
    draft: str = DEFAULT_DRAFT
    draft_model: str | None = None
    policy: str = DEFAULT_POLICY
    predictor: str | None = None
    preemption: str = "auto"
    swap_bytes: int = SWAP_BYTES
    chunk_tokens: int = 512
    max_running: int = 128
    max_waiting: int = 256
    calibration: str | None = None
    spill_dir: tuple[str, ...] = ()
    weights: str = LOSSLESS
    revision: str | None = None
    threads: int | None = None
    dtype: str = "auto"
    device: str = "cpu"
    date: str | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    @property
    def sampling(self) -> dict[str, float | None]:
        return {name: getattr(self, name) for name in DEFAULTABLE_OPTIONS}

    @contextlib.contextmanager
    def engine(self, neighbours: int = 1) -> Iterator["Engine"]:
        """Open the store, the model and the engine. The default `kv_memory` is split among `neighbours` engines."""
        from kvfold.cache.store.store import Store
        from kvfold.engine.engine import Engine
        from kvfold.engine.warmup import default_capacity
        from kvfold.models.loading import load
        from kvfold.utils.devices.threads import set_threads

        set_threads(self.threads)
        tiers: dict[str, Any] = {name: getattr(self, name) for name in ("disk_bytes", "redis", "redis_bytes")}
        has_store = self.store is not None or self.redis is not None
        with Store(disk=self.store, **tiers) if has_store else contextlib.nullcontext() as store:
            model, tokenizer = load(self.model, self.dtype, self.device, weights=self.weights, revision=self.revision)
            parameters = inspect.signature(Engine).parameters.keys() - {"weights", "revision"}
            options: dict[str, Any] = {name: value for name, value in vars(self).items() if name in parameters}
            options |= {
                "model": model,
                "tokenizer": tokenizer,
                "store": store,
                "kv_memory": self.kv_memory or default_capacity(model.device) // neighbours,
                "predictor": imported_predictor(self.predictor),
                "spill_dirs": self.spill_dir or None,
                "sampling": self.sampling,
            }
            with Engine(**options, _is_model_private=True) as engine:
                yield engine


def imported_predictor(name: str | None) -> Any:
    try:
        return pkgutil.resolve_name(name) if name else None
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot find the predictor {name!r}: {error}. Write module:function, with the module on PYTHONPATH. "
            "The built-in one is --policy 'wait(predictor=learned)'."
        ) from None
