"""Tables and figures as the manual prints them."""

import functools
from collections.abc import Sequence

from kvfold.tools.evaluation.intervals import Estimate, bootstrap
from scripts import pages

_BLOCK_TOKENS = 16
table = functools.partial(pages.table, has_figures=True)


def mean_kl(by_token: Sequence[float]) -> Estimate:
    """Neighbouring tokens are not independent, so the interval resamples blocks of them."""
    return bootstrap([by_token[first : first + _BLOCK_TOKENS] for first in range(0, len(by_token), _BLOCK_TOKENS)])


def kl_text(kl: Estimate) -> str:
    return "0" if kl.high is not None and kl.high < 5e-5 else kl.text(".4f" if kl.mean < 0.01 else ".3f")
