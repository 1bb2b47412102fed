"""What the tests of drafts share."""

from dataclasses import dataclass
from unittest import mock

import pytest
from support import KERNELS, VOCABULARY

from kvfold.drafts import Drafter
from kvfold.engine.speculation.costs import StepPlan

needs_cpu_kernels = pytest.mark.skipif(not KERNELS[0].multiply, reason="needs the native decoder")


def every_draft_pays():
    """Make a draft's length independent of this machine's timings."""
    return mock.patch.object(StepPlan, "pays", return_value=True)


def oracle(*texts, wrong_every=5):
    """Return a drafter that knows these whole texts, and gets every `wrong_every`-th place wrong on purpose."""

    @dataclass(frozen=True, kw_only=True)
    class Oracle(Drafter):
        def guess(self, request, draft):
            place = len(request.token_ids) + len(draft)
            text = next(text for text in texts if text[: request.prompt_len] == request.token_ids[: request.prompt_len])
            if place >= len(text) or len(draft) >= 7:
                return None
            return (text[place] + (place % wrong_every == 0)) % max(VOCABULARY, text[place] + 2), 1.0

    Oracle.name = "oracle"
    return Oracle()
