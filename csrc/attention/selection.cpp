#include "attention/selection.hpp"

#include <cmath>
#include <cstring>

namespace kvfold {
namespace {

constexpr int kRankShift = 5;            // leaves a histogram eight bins for each doubling of a weight
constexpr float kLeastExponent = -36.0f; // with a weight's own -50, products stay clear of slow subnormals

float to_float(const uint8_t* row, Kind kind, int channel) {
    uint32_t bits = 0;
    if (kind == Kind::float32) {
        std::memcpy(&bits, row + 4 * channel, 4);
    } else {
        uint16_t half;
        std::memcpy(&half, row + 2 * channel, 2);
        bits = kind == Kind::bfloat16 ? uint32_t{half} << 16 : (half & 0x8000u) << 16 | (half & 0x7fffu) << 13;
    }
    float number;
    std::memcpy(&number, &bits, 4);
    return kind == Kind::float16 ? number * 0x1p112f : number;
}

// Returns a rank that at least `top` of the ranks reach, and seldom many more. It is taken from the maxima of
// 4 * `top` columns of them.
uint16_t threshold(const uint16_t* ranks, int count, int top) {
    std::vector<uint16_t> maxima(std::min<int64_t>(count, int64_t{4} * top));
    for (size_t first = 0; first < size_t(count); first += maxima.size()) {
        const size_t columns = std::min(maxima.size(), count - first);
        for (size_t i = 0; i < columns; ++i) maxima[i] = std::max(maxima[i], ranks[first + i]);
    }
    int counts[1 << (16 - kRankShift)] = {}, bin = std::size(counts);
    for (const uint16_t rank : maxima) ++counts[rank >> kRankShift];
    for (int above = 0; above < top;) above += counts[--bin];
    return uint16_t(bin << kRankShift);
}

bool any_reaches(const uint16_t* block, uint16_t least) {
    using Eight = uint16_t __attribute__((vector_size(16)));
    Eight halves[2];
    std::memcpy(halves, block, sizeof halves);
    const auto reached = (halves[0] >= least) | (halves[1] >= least);
    uint64_t words[2];
    std::memcpy(words, &reached, sizeof words);
    return words[0] | words[1];
}

// Returns the `top` best indices, in order. Each entry is a rank above a 32-bit index, so the later wins a tie.
std::vector<int> largest(const std::vector<uint64_t>& ranked, int top) {
    std::vector<uint64_t> sorted = ranked;
    std::nth_element(sorted.begin(), sorted.end() - top, sorted.end());
    const uint64_t least = sorted.end()[-top];
    std::vector<int> indices(top + 1);
    int count = 0;
    for (const uint64_t entry : ranked) indices[count] = int(uint32_t(entry)), count += entry >= least;
    indices.pop_back();
    return indices;
}

} // namespace

Index::Index(Rule rule, int key_width, const std::vector<Slab>& slabs, const std::vector<int32_t>& table,
             std::vector<Summarised> heads, Kept kept, Bytes scratch)
    : rule_(rule), key_width_(key_width), heads_(std::move(heads)), kept_(kept), scratch_(scratch) {
    const bool is_sketch = rule.summary == Summary::sketch;
    require(is_sketch ? (rule.bits == 1 || rule.bits == 2) && rule.entry_tokens == 1
                      : rule.summary == Summary::boxes && rule.entry_tokens > 0 && !kept.tags,
            "unknown kind of summary");
    require(rule.page_tokens > 0 && rule.page_tokens % kCodeBlock == 0 && kBlockTokens % rule.page_tokens == 0 &&
                rule.page_tokens % rule.entry_tokens == 0 && rule.top > 0,
            "a summary's tokens or the number to choose are out of range");
    require(key_width > 0 && key_width <= kMaxWidth && key_width % kCodeBlock == 0, "a summary has the wrong width");
    require(!heads_.empty() && table.size() % heads_.size() == 0, "every head needs a row of summaries");
    require(reinterpret_cast<uintptr_t>(scratch.data) % sizeof(float) == 0, "the scores' memory is not aligned");
    width_ = is_sketch ? (key_width + kSketchBlock - 1) / kSketchBlock * kSketchBlock : key_width;
    const int64_t bytes = is_sketch ? 4 * width_ + rule.page_tokens * width_ * rule.bits / 8
                                    : 4 * width_ * (rule.page_tokens / rule.entry_tokens);
    columns_ = table.size() / heads_.size();
    summaries_.resize(table.size());
    for (size_t head = 0; head < heads_.size(); ++head) {
        require(size_t(heads_[head].pages) <= columns_, "a head has more summaries than its row");
        for (size_t cell = head * columns_; cell < head * columns_ + heads_[head].pages; ++cell) {
            const size_t number = uint32_t(table[cell]) >> kSlotBits, slot = table[cell] & kSlotMask;
            require(number < slabs.size() && int64_t(slot) < slabs[number].pages, "a page id is not in the pool");
            const Slab& slab = slabs[number];
            require(slab.format.kind == Kind::words && slab.page_bytes == bytes && slab.segment.place == Place::memory,
                    "a page is not a summary of this kind");
            summaries_[cell] = slab.data + slot * bytes;
        }
    }
}

void Index::check(const PageSpans& keys) const {
    require(keys.heads() == heads_.size() && keys.width() == key_width_, "the summaries do not match the keys");
    for (size_t head = 0; head < heads_.size(); ++head) {
        const auto [origin, pages, start] = heads_[head];
        require(pages == 0 || (origin > -rule_.page_tokens && start >= 0 && start < 1 << 30 &&
                               origin + int64_t{pages} * rule_.page_tokens <= keys.length(head)),
                "a summary is of keys that the head does not hold");
    }
}

Range Index::candidates(size_t head, int first_visible) const {
    const Summarised& covered = heads_[head];
    if (covered.pages == 0) return {0, 0};
    const Range range{std::max(covered.origin, first_visible), covered.origin + covered.pages * rule_.page_tokens};
    return range.end - range.begin > int64_t{rule_.top} * rule_.entry_tokens ? range : Range{0, 0};
}

Kept Index::kept(size_t head) const {
    if (!kept_.tags) return {};
    const size_t slots = head * rule_.top;
    return {kept_.tags + slots, kept_.records + slots * kept_.record_bytes, kept_.record_bytes, heads_[head].start};
}

Choice::Choice(const Index& index, size_t head, Range candidates, const std::vector<Query>& queries, Kind kind,
               float scale, float softcap, size_t& used)
    : index_(index), head_(head), candidates_(candidates), query_count_(int(queries.size())), softcap_(softcap),
      queries_(queries.size() * index.width_) {
    const Rule& rule = index.rule_;
    const Summarised& covered = index.heads_[head];
    first_entry_ = (candidates.begin - covered.origin) / rule.entry_tokens;
    entries_ = covered.pages * (rule.page_tokens / rule.entry_tokens);
    const size_t bytes = size_t(entries_) * query_count_ * (rule.summary == Summary::sketch ? 2 : 4);
    require(used + bytes <= index.scratch_.size, "the scores' memory is too small");
    output_ = index.scratch_.data + used;
    used += bytes;
    for (int q = 0; q < query_count_; ++q)
        for (int c = 0; c < index.key_width_; ++c)
            queries_[q * index.width_ + c] = to_float(queries[q].data, kind, c) * scale;
    peaks_.resize(size_t(blocks()) * query_count_);
    totals_.resize(peaks_.size());
}

Scan Choice::part(int first_block, int last_block) {
    const Rule& rule = index_.rule_;
    const int page_entries = rule.page_tokens / rule.entry_tokens, first = first_block * kBlockTokens;
    return {.queries = queries_.data(),
            .query_count = query_count_,
            .width = index_.width_,
            .summaries = &index_.summaries_[head_ * index_.columns_ + first / page_entries],
            .pages = (std::min(entries_, last_block * kBlockTokens) - first) / page_entries,
            .readable = (entries_ - first) / page_entries,
            .entries = page_entries,
            .bits = rule.bits,
            .begin = first_entry_ - first,
            .softcap = softcap_,
            .scores = thread_scratch().scores.reserve(size_t(query_count_) * kScoreStride),
            .output = output_ + size_t(first) * (rule.summary == Summary::sketch ? 2 : 4),
            .stride = entries_,
            .peaks = &peaks_[size_t(first_block) * query_count_],
            .totals = &totals_[size_t(first_block) * query_count_]};
}

void Choice::scan(const Kernel& kernel, int first_block, int last_block) {
    (index_.rule_.summary == Summary::sketch ? kernel.scan_sketches : kernel.scan_boxes)(part(first_block, last_block));
}

// Ranks tokens by the sum of the queries' softmax weights.
std::vector<int> Choice::best_tokens(const Kernel& kernel, const float* others) {
    for (int q = 0; q < query_count_; ++q) {
        float peak = others[q], total = 0;
        for (size_t i = q; i < peaks_.size(); i += query_count_) peak = std::max(peak, peaks_[i]);
        for (size_t i = q; i < peaks_.size(); i += query_count_) total += totals_[i] * std::exp(peaks_[i] - peak);
        const float log_sum_exp = peak + std::log(total + std::exp(others[q] - peak));
        for (size_t i = q; i < peaks_.size(); i += query_count_) peaks_[i] -= log_sum_exp;
    }
    const float most = *std::max_element(peaks_.begin(), peaks_.end());
    for (float& peak : peaks_) peak = peak - most > kLeastExponent ? std::exp(peak - most) : 0.0f;
    kernel.add_weights(part(0, blocks()));

    const auto* ranks = reinterpret_cast<const uint16_t*>(output_);
    const uint16_t least = threshold(ranks + first_entry_, entries_ - first_entry_, index_.rule_.top);
    std::vector<uint64_t> ranked;
    size_t count = 0;
    for (int first = first_entry_ / kCodeBlock * kCodeBlock; first < entries_; first += kCodeBlock) {
        if (!any_reaches(ranks + first, least)) continue;
        if (ranked.size() < count + kCodeBlock) ranked.resize(2 * (count + index_.rule_.top + kCodeBlock));
        for (int t = std::max(first, first_entry_); t < first + kCodeBlock; ++t) {
            ranked[count] = uint64_t{ranks[t]} << 32 | t;
            count += ranks[t] >= least;
        }
    }
    ranked.resize(count);
    return largest(ranked, index_.rule_.top);
}

// Ranks boxes by how near a box's bound comes to the best box's, for the query where it comes nearest.
std::vector<int> Choice::best_boxes() const {
    std::vector<float> gaps(entries_, INFINITY);
    for (int q = 0; q < query_count_; ++q) {
        const float* bounds = reinterpret_cast<const float*>(output_) + size_t(q) * entries_;
        const float best = *std::max_element(bounds + first_entry_, bounds + entries_);
        for (int box = first_entry_; box < entries_; ++box) gaps[box] = std::min(gaps[box], best - bounds[box]);
    }
    std::vector<uint64_t> ranked;
    for (int box = first_entry_; box < entries_; ++box) {
        uint32_t bits; // positive floats are ordered as their bits
        std::memcpy(&bits, &gaps[box], sizeof bits);
        ranked.push_back(uint64_t{~(bits << 1)} << 32 | box);
    }
    return largest(ranked, index_.rule_.top);
}

std::vector<Range> Choice::choose(const Kernel& kernel, const float* others) {
    const Rule& rule = index_.rule_;
    std::vector<Range> ranges;
    ranges.reserve(rule.top);
    for (const int entry : rule.summary == Summary::sketch ? best_tokens(kernel, others) : best_boxes()) {
        const int first = index_.heads_[head_].origin + entry * rule.entry_tokens;
        const Range range{std::max(first, candidates_.begin), first + rule.entry_tokens};
        if (rule.summary == Summary::boxes && !ranges.empty() && ranges.back().end == range.begin)
            ranges.back().end = range.end;
        else ranges.push_back(range);
    }
    if (index_.kept_.tags) assign_slots(ranges);
    return ranges;
}

// A token that is already kept stays in its slot, and the others take those that are left.
void Choice::assign_slots(std::vector<Range>& tokens) const {
    const Kept kept = index_.kept(head_);
    std::vector<int> free;
    for (int slot = 0; slot < index_.rule_.top; ++slot) {
        const int64_t token = int64_t{kept.tags[slot]} - kept.origin;
        const auto match =
            std::partition_point(tokens.begin(), tokens.end(), [&](const Range& r) { return r.begin < token; });
        if (match != tokens.end() && match->begin == token && match->kept < 0) match->kept = slot;
        else free.push_back(slot), kept.tags[slot] = -1;
    }
    for (Range& token : tokens)
        if (token.kept < 0) token.kept = free.back(), free.pop_back();
}

} // namespace kvfold
