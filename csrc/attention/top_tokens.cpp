#include "attention/top_tokens.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace kvfold {
namespace {

constexpr int kSinks = 4;
constexpr int kSlotsPerRecent = 4; // the last tokens get a share of the slots whatever their scores

} // namespace

TopTokens::TopTokens(const DraftPages& pages, size_t head, int stored, int new_tokens)
    : pages_(pages), head_(head), stored_(stored), slots_(pages.keys.length(head) - new_tokens) {
    require(slots_ >= 0 && pages.values.length(head) == pages.keys.length(head),
            "a draft cache has no room for the new tokens");
    kept_.reserve(slots_);
}

void TopTokens::write(const PageSpans& side, int slot, const Piece& source, int row) const {
    const Run run = side.run_at(head_, slot, slot + 1);
    const Format& format = run.slab->format;
    require(format.bits == 16 && format.kind == source.format->kind && format.width == source.format->width,
            "a draft cache must have the 16-bit rows of its full cache");
    const int64_t bytes = 2 * format.width;
    std::memcpy(const_cast<uint8_t*>(run.slab->data) + run.slot * run.slab->page_bytes + run.first * bytes,
                source.data + (source.first + row) * source.stride, bytes);
}

void TopTokens::offer(const std::vector<Piece>& keys, const std::vector<Piece>& values, int first,
                      const float* logits) {
    const auto is_above = [](const Entry& a, const Entry& b) { return a.logit > b.logit; };
    const std::lock_guard locked(lock_);
    const int recent = stored_ - slots_ / kSlotsPerRecent;
    auto value = values.begin();
    int token = first, value_start = first;
    for (const Piece& key : keys)
        for (int row = 0; row < key.count && token < stored_ && slots_; ++row, ++token) {
            const float logit = token < kSinks || token >= recent ? INFINITY : logits[token - first];
            if (int(kept_.size()) < slots_) kept_.push_back({logit, int(kept_.size())});
            else if (logit > kept_.front().logit) std::pop_heap(kept_.begin(), kept_.end(), is_above);
            else continue;
            while (token >= value_start + value->count) value_start += value++->count;
            kept_.back().logit = logit;
            write(pages_.keys, kept_.back().slot, key, row);
            write(pages_.values, kept_.back().slot, *value, token - value_start);
            std::push_heap(kept_.begin(), kept_.end(), is_above);
        }
}

void TopTokens::write_new(int token, const Piece& key, const Piece& value) const {
    write(pages_.keys, slots_ + token, key, 0);
    write(pages_.values, slots_ + token, value, 0);
}

} // namespace kvfold
