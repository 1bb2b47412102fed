// Decode steps, with or without drafts. A token's result has the same bits in either, and in any batch, because:
// - a head's keys are split at places that depend on neither the queries nor the head's length;
// - earlier tokens of the pass are read as their pages will hold them;
// - a token's own key, which is not rounded yet, is added in a step of its own.
#include "attention/work.hpp"

namespace kvfold {

bool AttentionMetadata::decodes(const Sequence& sequence) const {
    return !fetch_options_.stored_only && (verification_ || sequence.count == 1);
}

void AttentionMetadata::split_decode(const Work& whole, int threads, std::vector<Work>& works) const {
    // Only the last heads are split, which is enough for the threads to end together.
    const int split_heads = threads == 1 ? 0 : std::min(kv_heads_, 2 * threads);
    if (whole.kv_head < kv_heads_ - split_heads) return works.push_back(whole);
    const size_t first = works.size();
    const int least = std::max(2048 / threads, kMaxPageTokens);
    Work part = whole;
    for (int64_t place = whole.begin; works.size() == first || part.begin < whole.end; part.begin = part.end) {
        const int64_t share = (place - whole.begin) * split_heads / (kTasksPerThread * threads);
        place += std::max<int64_t>(share, least) / kMaxPageTokens * kMaxPageTokens;
        part.end = place < whole.end ? keys_.page_start(whole.head, int(place)) : whole.end;
        works.push_back(part);
    }
    std::reverse(works.begin() + first, works.end()); // the longest first
    for (size_t i = first; i < works.size(); ++i)
        works[i].part = int(i - first), works[i].parts = int(works.size() - first);
}

// Lists the new tokens [begin, end) in the number format that they will be stored in.
void AttentionMetadata::list_as_stored(const Call& call, const Work& work, int begin, int end) const {
    Scratch& scratch = thread_scratch();
    const int count = std::max(end - begin, 0);
    auto* narrowed =
        reinterpret_cast<uint16_t*>(scratch.narrowed.reserve(size_t(count) * (keys_.width() + values_.width())));
    const auto list = [&](const Tensor& tensor, Format& format, std::vector<Piece>& pieces) {
        const uint8_t* first = address(tensor, work.sequence->row, work.kv_head, work.sequence->start + begin);
        const bool narrows = verification_->stores_float16 && tensor.kind == Kind::float32;
        format = {narrows ? Kind::float16 : tensor.kind, 0, kPieceTokens, int(tensor.shape[3]), 0};
        if (!narrows) return list_new(format, tensor.strides[2], first, 0, count, pieces);
        for (int token = 0; token < count; ++token)
            kernel_.narrow(reinterpret_cast<const float*>(first + token * tensor.strides[2]), format.width,
                           narrowed + size_t(token) * format.width);
        list_new(format, 2 * format.width, reinterpret_cast<const uint8_t*>(narrowed), 0, count, pieces);
        narrowed += size_t(count) * format.width;
    };
    list(call.keys, scratch.new_keys, scratch.keys);
    list(call.values, scratch.new_values, scratch.values);
}

void AttentionMetadata::attend_to_self(const Call& call, const Work& work, const Partial& result) const {
    Scratch& scratch = thread_scratch();
    Work self = work;
    self.is_decode = false, self.top_tokens = nullptr, self.tokens = 1, self.queries = work.queries / work.tokens;
    for (int token = 0; token < work.tokens; ++token) {
        self.first_token = work.first_token + token;
        self.begin = keys_.length(work.head) + self.first_token, self.end = self.begin + 1;
        list_queries(call, self);
        scratch.keys.clear(), scratch.values.clear();
        attend_to_end(call, self, self.begin, result.from(token * self.queries, values_.width()));
    }
    for (int token = 0; work.top_tokens && token < work.sequence->count; ++token) {
        scratch.keys.clear(), scratch.values.clear();
        list_as_stored(call, work, token, token + 1);
        work.top_tokens->write_new(token, scratch.keys[0], scratch.values[0]);
    }
}

} // namespace kvfold
