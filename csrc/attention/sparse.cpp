// Block-sparse attention. A tile of queries reads the runs of keys that its pattern lists, and no others.
#include <algorithm>

#include "attention/work.hpp"

namespace kvfold {
namespace {

constexpr int kMostDilation = 1 << 20;

// The opening and the chosen blocks, as far as they lie before `limit`.
std::vector<Range> list_runs(int opening, const uint8_t* blocks, int count, int limit) {
    std::vector<Range> runs;
    const auto add = [&](int begin, int end) {
        if ((end = std::min(end, limit)) <= begin) return;
        if (runs.empty() || runs.back().end < begin) runs.push_back({begin, end});
        else runs.back().end = std::max(runs.back().end, end);
    };
    add(0, opening);
    for (int block = 0; block < std::min(count, limit / kSparseBlock + 1); ++block)
        if (blocks[block]) add(block * kSparseBlock, (block + 1) * kSparseBlock);
    return runs;
}

// Gives the listed queries the range [0, seen(first)), where `first` begins their band.
template <class Seen> void limit_queries(const std::vector<Query>& bands, Seen&& seen) {
    std::vector<Query>& queries = thread_scratch().queries;
    queries = bands;
    for (size_t q = 0; q < bands.size(); ++q) {
        queries[q].begin = 0;
        queries[q].end = q && bands[q].begin == bands[q - 1].begin ? queries[q - 1].end : seen(bands[q].begin);
    }
}

// The work's queries, each with its band.
std::vector<Query>& thread_bands() {
    thread_local std::vector<Query> bands;
    return bands;
}

} // namespace

std::vector<AttentionMetadata::Work> AttentionMetadata::divide_sparse(const Call& call) const {
    const Sparsity& sparsity = *call.sparsity;
    const int group = int(call.queries.shape[1] / kv_heads_);
    const int most_heads = sparsity.blocks || sparsity.columns ? 1 : group;
    const int step = sparsity.blocks ? kSparseTile : std::max(1, kTaskQueries / most_heads);
    const int without_query = int(call.keys.shape[2] - call.queries.shape[2]);
    std::vector<Work> works;
    for (size_t s = 0; s < sequences_.size(); ++s) {
        const Sequence& sequence = sequences_[s];
        const int first = std::max(0, without_query - sequence.start);
        for (int kv_head = 0; kv_head < kv_heads_; ++kv_head) {
            const size_t head = (s * layers_ + call.layer) * kv_heads_ + kv_head;
            const auto asks = [&](int member) {
                return !sparsity.asking || sparsity.asking[(s * kv_heads_ + kv_head) * group + member];
            };
            for (int last = sequence.count, token; last > first; last = token) {
                token = std::max(first, last - 1 - (keys_.length(head) + last - 1) % step);
                for (int member = 0, heads; member < group; member += std::max(heads, 1)) {
                    for (heads = 0; heads < most_heads && member + heads < group && asks(member + heads);) ++heads;
                    const int tokens = last - token, end = keys_.length(head) + last;
                    if (heads)
                        works.push_back({.sequence = &sequence,
                                         .head = head,
                                         .kv_head = kv_head,
                                         .first_token = token,
                                         .tokens = tokens,
                                         .queries = tokens * heads,
                                         .begin = 0,
                                         .end = end,
                                         .parts = 1,
                                         .skipped_heads = member});
                }
            }
        }
    }
    return works;
}

void AttentionMetadata::attend_runs(const Call& call, const Work& work, const std::vector<Range>& runs, Bytes buffer,
                                    const Partial& result) const {
    Scratch& scratch = thread_scratch();
    if (!keys_.is_resident() || !values_.is_resident()) {
        limit_queries(thread_bands(), [](int first) { return first; });
        Work part = work;
        for (const Range& run : runs) {
            part.begin = run.begin, part.end = run.end;
            attend_range(call, part, buffer, result);
        }
        return;
    }
    // One task for all of them, since a softmax over a short run costs as much as its products.
    const Sequence& sequence = *work.sequence;
    const int stored = keys_.length(work.head);
    const Format new_keys{call.keys.kind, 0, kPieceTokens, keys_.width(), 0};
    const Format new_values{call.values.kind, 0, kPieceTokens, values_.width(), 0};
    const auto list = [&](const PageSpans& tables, const Format& format, const Tensor& tensor,
                          std::vector<Piece>& pieces) {
        const uint8_t* first = address(tensor, sequence.row, work.kv_head, sequence.start);
        pieces.clear();
        for (const Range& run : runs) {
            if (run.begin < stored) tables.list_pieces(work.head, run.begin, run.end, pieces);
            list_new(format, tensor.strides[2], first, std::max(run.begin - stored, 0), run.end - stored, pieces);
        }
        link_prefetches(pieces);
    };
    list(keys_, new_keys, call.keys, scratch.keys), list(values_, new_values, call.values, scratch.values);
    limit_queries(thread_bands(), [&](int first) {
        int count = 0;
        for (const Range& run : runs) count += std::clamp(first - run.begin, 0, run.end - run.begin);
        return count;
    });
    attend_pieces(call, work, 0, result);
}

// Copies the columns that no run covers into one matrix, and attends to it. The work ends where the last band begins.
void AttentionMetadata::attend_columns(const Call& call, const Work& work, const std::vector<Range>& runs,
                                       const Partial& result) const {
    const Sparsity& sparsity = *call.sparsity;
    const size_t key_width = keys_.width(), value_width = values_.width(), count = sparsity.column_count;
    const size_t group = call.queries.shape[1] / kv_heads_;
    const size_t origin =
        (((work.sequence - sequences_.data()) * kv_heads_ + work.kv_head) * group + work.skipped_heads) * count;
    thread_local Buffer key_buffer, value_buffer;
    float *keys = key_buffer.reserve(count * key_width), *values = value_buffer.reserve(count * value_width);
    std::vector<int> taken;
    auto run = runs.begin();
    for (size_t i = origin; i < origin + count && sparsity.columns[i] < work.end; ++i) {
        const int column = sparsity.columns[i];
        while (run != runs.end() && run->end <= column) ++run;
        if (run != runs.end() && run->begin <= column) continue;
        std::copy_n(sparsity.column_keys + i * key_width, key_width, keys + taken.size() * key_width);
        std::copy_n(sparsity.column_values + i * value_width, value_width, values + taken.size() * value_width);
        taken.push_back(column);
    }
    if (taken.empty()) return;
    Scratch& scratch = thread_scratch();
    const Format key_format{Kind::float32, 0, kPieceTokens, keys_.width(), 0};
    const Format value_format{Kind::float32, 0, kPieceTokens, values_.width(), 0};
    const auto list = [&](const Format& format, const float* rows, std::vector<Piece>& pieces) {
        pieces.clear();
        list_new(format, int64_t{sizeof(float)} * format.width, reinterpret_cast<const uint8_t*>(rows), 0,
                 int(taken.size()), pieces);
        link_prefetches(pieces);
    };
    list(key_format, keys, scratch.keys), list(value_format, values, scratch.values);
    limit_queries(thread_bands(),
                  [&](int first) { return int(std::lower_bound(taken.begin(), taken.end(), first) - taken.begin()); });
    attend_pieces(call, work, 0, result);
}

void AttentionMetadata::attend_sparse(const Call& call, const Work& work, Bytes buffer) const {
    const Sparsity& sparsity = *call.sparsity;
    const Sequence& sequence = *work.sequence;
    const int group = int(call.queries.shape[1] / kv_heads_), stored = keys_.length(work.head);
    const int first_head = work.kv_head * group + work.skipped_heads;
    const int first_query = sequence.start - int(call.keys.shape[2] - call.queries.shape[2]);
    const size_t place = (work.sequence - sequences_.data()) * kv_heads_ + work.kv_head;
    std::vector<Query>& bands = thread_bands();
    Work before = work, band = work;
    before.end = 0, band.begin = work.end, band.dilation = sparsity.dilation;
    bands.clear();
    for (int token = work.first_token; token < work.first_token + work.tokens; ++token) {
        const int first = std::clamp(sparsity.first[place * sparsity.tokens + token], 0, stored + token);
        before.end = std::max(before.end, first), band.begin = std::min(band.begin, first);
        for (int head = first_head; head < first_head + work.queries / work.tokens; ++head)
            bands.push_back(
                {address(call.queries, sequence.row, head, first_query + token), first, stored + token + 1});
    }

    const int tile = (stored + work.first_token) / kSparseTile - stored / kSparseTile;
    const size_t row = (place * group + work.skipped_heads) * sparsity.tiles + tile;
    const uint8_t* blocks = tile < sparsity.tiles ? sparsity.blocks + row * sparsity.block_count : nullptr;
    const std::vector<Range> runs =
        list_runs(sparsity.opening[place], blocks, blocks ? sparsity.block_count : 0, before.end);
    const int width = values_.width();
    const Partial result(thread_scratch().result.reserve(Partial::floats(work.queries, width)), work.queries, width);
    result.clear(work.queries, width);
    if (!runs.empty()) attend_runs(call, before, runs, buffer, result);
    if (sparsity.column_count) attend_columns(call, before, runs, result);
    thread_scratch().queries = bands;
    attend_range(call, band, buffer, result);
    finish(call, work, &result);
}

void AttentionMetadata::run_sparse(const Call& call) const {
    const Sparsity& sparsity = *call.sparsity;
    require(sparsity.tokens >= most_tokens_ && sparsity.dilation > 0 && sparsity.dilation <= kMostDilation,
            "a sparse pattern needs a band for each new token, and a dilation from 1 to 2^20");
    require(!window_ && !fetch_options_.stored_only && !keys_.is_coded() && !values_.is_coded(),
            "sliding heads, a worker's heads and coded pages are not read sparsely");
    const std::vector<Work> works = divide_sparse(call);
    int64_t cost = 0;
    for (const Work& work : works) cost += work.cost();
    run_sharing(works.size(), cost >= 2 * kLeastSharedCost ? call.threads : 1, fetch_options_.buffer,
                Fetcher::least_bytes(keys_), [&](size_t i, Bytes buffer) { attend_sparse(call, works[i], buffer); });
}

} // namespace kvfold
