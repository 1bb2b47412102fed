"""The policies by name."""

from typing import Any

from kvfold.engine.policies.capped import NestedWaitCapped
from kvfold.engine.policies.chunked import Chunked
from kvfold.engine.policies.nested_wait import NestedWait
from kvfold.engine.policies.paced import Paced
from kvfold.engine.policies.policy import Policy
from kvfold.engine.policies.prefill_first import PrefillFirst
from kvfold.engine.policies.wait import Wait

POLICIES: dict[str, type[Policy[Any]]] = {
    "prefill-first": PrefillFirst,
    "chunked": Chunked,
    "wait": Wait,
    "nested-wait": NestedWait,
    "nested-wait-capped": NestedWaitCapped,
    "paced": Paced,
}
