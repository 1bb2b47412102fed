"""The policies by name."""

from typing import Any

from kvfold.scheduling.capped import NestedWaitCapped
from kvfold.scheduling.chunked import Chunked
from kvfold.scheduling.nested_wait import NestedWait
from kvfold.scheduling.paced import Paced
from kvfold.scheduling.policy import Policy
from kvfold.scheduling.prefill_first import PrefillFirst
from kvfold.scheduling.wait import Wait

POLICIES: dict[str, type[Policy[Any]]] = {
    "prefill-first": PrefillFirst,
    "chunked": Chunked,
    "wait": Wait,
    "nested-wait": NestedWait,
    "nested-wait-capped": NestedWaitCapped,
    "paced": Paced,
}
