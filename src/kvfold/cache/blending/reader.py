"""Reads a passage's keys and values out of its pages, as they stand at its place in the prompt."""

import torch
from torch import Tensor

from kvfold.cache.blending.sources import LoadedPassage
from kvfold.models.rotary import NO_ROTARY, Rotary
from kvfold.paging.page_table import PageTable
from kvfold.paging.spans import PageSpans


class PassageReader:
    """Each method fills `output` [KV heads, the passage's tokens, head_dim]."""

    def __init__(self, passage: LoadedPassage) -> None:
        self.passage, self._source = passage, passage.source
        self._spans: dict[PageTable, PageSpans] = {}

    def read_keys(self, layer: int, output: Tensor) -> None:
        page_table = self._source.groups[self._source.places[layer][0]].keys
        self._read(page_table, layer, self._source.kv_config.rotaries[layer], output)

    def read_values(self, layer: int, output: Tensor) -> None:
        self._read(self._source.groups[self._source.places[layer][0]].values, layer, NO_ROTARY, output)

    def _read(self, page_table: PageTable, layer: int, rotary: Rotary, output: Tensor) -> None:
        passage, (group, layer_in_group), width = self.passage, self._source.places[layer], output.shape[2]
        heads, shift = self._source.groups[group].head_ids(layer_in_group)[0], passage.start - passage.source_start
        read_tokens = self._source.kv_config.group_backends[group].read_tokens
        if read_tokens and output.dtype is torch.float32 and width == page_table.layout.body.width:
            if page_table not in self._spans:
                self._spans[page_table] = page_table.page_spans()
            spans, begin = self._spans[page_table].select(heads), passage.source_start - int(page_table.start[heads[0]])
            read_tokens(spans, begin, output, shift * rotary.frequencies, rotary.interleaved)
            return
        tokens = page_table.read_run(heads, passage.source_start, passage.source_stop)[..., :width]
        output.copy_(rotary.rotate(tokens, torch.tensor(shift)) if len(rotary.frequencies) else tokens)
