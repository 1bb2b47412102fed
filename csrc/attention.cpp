// Divides a call into tasks, runs them on OpenMP's threads, and merges split keys by log-sum-exp.
#include "attention.hpp"

#include <algorithm>
#include <cmath>

#include "tasks.hpp"

namespace kvfold {
namespace {

constexpr int kLeastSplitKeys = 320; // a shorter range costs more to merge than it saves

const uint8_t* address(const Tensor& tensor, int row, int head, int token) {
    return tensor.data + row * tensor.strides[0] + head * tensor.strides[1] + token * tensor.strides[2];
}

// The head's tokens [begin, end), where the new ones follow those in pages.
void list_pieces(const Tables& tables, size_t head, const Format& format, const Tensor& fresh,
                 const uint8_t* first_fresh, int begin, int end, std::vector<Piece>& pieces) {
    pieces.clear();
    tables.list_pieces(head, begin, end, pieces);
    const int stored = tables.length(head);
    for (int token = std::max(begin, stored); token < end; token += kPieceTokens)
        pieces.push_back({first_fresh, nullptr, nullptr, &format, fresh.strides[2], token - stored,
                          std::min(kPieceTokens, end - token)});
    link_prefetches(pieces);
}

} // namespace

struct Plan::Work {
    const Sequence* sequence;
    size_t head; // in the tables
    int kv_head;
    int first_token, tokens; // among the sequence's new ones
    int queries;
    int begin, end; // of the keys
    int parts;      // how many consecutive works share these queries

    // Reading a key costs about as much as serving four queries with it.
    int64_t cost() const { return int64_t{end - begin} * (queries + 4) / 4; }
};

struct Plan::Partial {
    float *weighted, *peak, *total;

    static size_t floats(int queries, int width) { return (size_t(queries) * (width + 2) + 15) / 16 * 16; }
    Partial(float* memory, int queries, int width)
        : weighted(memory), peak(memory + size_t(queries) * width), total(peak + queries) {}
};

Plan::Plan(Kernel kernel, Tables keys, Tables values, std::vector<Sequence> sequences, int layers, int kv_heads,
           int window, std::vector<int32_t> first_visible)
    : kernel_(kernel), keys_(std::move(keys)), values_(std::move(values)), sequences_(std::move(sequences)),
      layers_(layers), kv_heads_(kv_heads), window_(window), first_visible_(std::move(first_visible)) {
    require(layers > 0 && kv_heads > 0 && window >= 0, "a plan needs layers, heads and a window of 0 or more");
    const size_t heads = sequences_.size() * layers * kv_heads;
    require(keys_.heads() == heads && values_.heads() == heads, "the tables do not match the number of heads");
    for (size_t head = 0; head < heads; ++head)
        require(keys_.length(head) == values_.length(head), "a head's keys and values differ in number");
    for (const Sequence& sequence : sequences_) {
        require(sequence.row >= 0 && sequence.start >= 0 && sequence.count >= 0 && sequence.count < 1 << 29,
                "a sequence has a place or length that is out of range");
        most_tokens_ = std::max(most_tokens_, sequence.count);
    }
    require(first_visible_.empty() || first_visible_.size() == heads * most_tokens_,
            "first_visible needs an entry for each head and new token");
}

void Plan::check(const Call& call) const {
    const int64_t *queries = call.queries.shape, *keys = call.keys.shape, *values = call.values.shape;
    require(call.layer >= 0 && call.layer < layers_, "the layer is not in the plan");
    require(std::equal(keys, keys + 3, values), "keys and values differ in shape");
    require(keys[1] == kv_heads_, "the number of KV heads differs from the plan's");
    require(queries[0] == keys[0] && queries[2] <= keys[2], "the queries do not match the keys' rows and tokens");
    require(queries[1] > 0 && queries[1] % kv_heads_ == 0, "the query heads are not a multiple of the KV heads");
    require(queries[3] == keys_.width() && keys[3] == keys_.width() && values[3] == values_.width(),
            "a width differs from the plan's");
    require(call.softcap >= 0 && call.threads > 0, "the soft cap or the number of threads is out of range");
    for (const Sequence& sequence : sequences_)
        require(sequence.row < keys[0] && int64_t{sequence.start} + sequence.count <= keys[2],
                "a sequence lies outside the tensors");
}

int Plan::first_visible(size_t head, int token) const {
    const int own = keys_.length(head) + token;
    if (!first_visible_.empty()) return std::clamp(first_visible_[head * most_tokens_ + token], 0, own);
    return window_ > 0 ? std::max(0, own + 1 - window_) : 0;
}

std::vector<Plan::Work> Plan::divide(const Call& call, int& threads) const {
    const int group = int(call.queries.shape[1] / kv_heads_);
    const int step = std::max(1, kTaskQueries / group);
    const int without_query = int(call.keys.shape[2] - call.queries.shape[2]);
    std::vector<Work> whole;
    int64_t cost = 0;
    for (size_t s = 0; s < sequences_.size(); ++s) {
        const Sequence& sequence = sequences_[s];
        const int first = std::max(0, without_query - sequence.start);
        for (int kv_head = 0; kv_head < kv_heads_; ++kv_head) {
            const size_t head = (s * layers_ + call.layer) * kv_heads_ + kv_head;
            // Later tokens see more keys. They go first, so that the threads end on small tasks.
            for (int last = sequence.count; last > first; last -= step) {
                const int token = std::max(first, last - step);
                whole.push_back({&sequence, head, kv_head, token, last - token, (last - token) * group,
                                 first_visible(head, token), keys_.length(head) + last, 1});
                cost += whole.back().cost();
            }
        }
    }
    threads = int(std::clamp<int64_t>(cost / kLeastSharedCost, 1, call.threads));
    if (threads == 1) return whole;

    std::vector<Work> works;
    for (Work rest : whole) {
        // Each part is a share of what is left, so the threads end together even if one of them is slowed down.
        const size_t first = works.size();
        while (rest.begin < rest.end) {
            const int keys = rest.end - rest.begin;
            const double share = double(keys) * cost / rest.cost() / (1.5 * threads);
            const int wanted = int(std::clamp<double>(share, std::min(keys, kLeastSplitKeys), keys));
            Work part = rest;
            if (keys - wanted >= kLeastSplitKeys) part.end = keys_.page_start(rest.head, rest.begin + wanted);
            works.push_back(part);
            cost = std::max(cost - part.cost(), int64_t{1});
            rest.begin = part.end;
        }
        for (size_t i = first; i < works.size(); ++i) works[i].parts = int(works.size() - first);
    }
    return works;
}

void Plan::attend(const Call& call, const Work& work, const Partial& result) const {
    Scratch& scratch = thread_scratch();
    const Sequence& sequence = *work.sequence;
    const int group = work.queries / work.tokens;
    const int first_query = sequence.start - int(call.keys.shape[2] - call.queries.shape[2]);
    scratch.queries.clear();
    for (int token = work.first_token; token < work.first_token + work.tokens; ++token)
        for (int head = work.kv_head * group; head < (work.kv_head + 1) * group; ++head)
            scratch.queries.push_back({address(call.queries, sequence.row, head, first_query + token),
                                       first_visible(work.head, token), keys_.length(work.head) + token + 1});
    const Format new_keys{call.keys.kind, 0, kPieceTokens, keys_.width(), 0};
    const Format new_values{call.values.kind, 0, kPieceTokens, values_.width(), 0};
    list_pieces(keys_, work.head, new_keys, call.keys, address(call.keys, sequence.row, work.kv_head, sequence.start),
                work.begin, work.end, scratch.keys);
    list_pieces(values_, work.head, new_values, call.values,
                address(call.values, sequence.row, work.kv_head, sequence.start), work.begin, work.end, scratch.values);
    const size_t queries = work.queries;
    kernel_({scratch.queries.data(),
             work.queries,
             call.queries.kind,
             scratch.keys.data(),
             int(scratch.keys.size()),
             scratch.values.data(),
             work.begin,
             keys_.width(),
             values_.width(),
             call.scale,
             call.softcap,
             scratch.scaled_queries.reserve(queries * keys_.width()),
             scratch.scores.reserve(queries * kScoreStride),
             scratch.tiles.reserve(2 * kPieceTokens * std::max(keys_.width(), values_.width())),
             result.weighted,
             result.peak,
             result.total,
             nullptr,
             nullptr,
             Tally::sum});
}

void Plan::finish(const Call& call, const Work& work, const Partial* parts) const {
    const int group = work.queries / work.tokens, width = values_.width();
    const int64_t* shape = call.queries.shape;
    const int64_t first_query = work.sequence->start + work.first_token - (call.keys.shape[2] - shape[2]);
    for (int q = 0; q < work.queries; ++q) {
        const int head = work.kv_head * group + q % group;
        const int64_t place = (work.sequence->row * shape[2] + first_query + q / group) * shape[1] + head;
        float peak = call.sink_logits ? call.sink_logits[head] : parts[0].peak[q];
        for (int part = 0; part < work.parts; ++part) peak = std::max(peak, parts[part].peak[q]);
        const auto decay = [peak](float other) { return other == peak ? 1.0f : std::exp(other - peak); };
        float total = call.sink_logits ? decay(call.sink_logits[head]) : 0.0f;
        for (int part = 0; part < work.parts; ++part) total += parts[part].total[q] * decay(parts[part].peak[q]);
        float* output = call.output + place * width;
        std::fill_n(output, width, 0.0f);
        for (int part = 0; part < work.parts; ++part) {
            const float share = decay(parts[part].peak[q]) / total;
            const float* weighted = parts[part].weighted + size_t(q) * width;
            for (int c = 0; c < width; ++c) output[c] += share * weighted[c];
        }
        if (call.log_sum_exp) call.log_sum_exp[place] = peak + std::log(total);
    }
}

void Plan::run(const Call& call) const {
    check(call);
    int threads = 1;
    const std::vector<Work> works = divide(call, threads);
    const int width = values_.width();

    // Works that split their keys keep their results until all have run.
    size_t floats = 0;
    for (const Work& work : works) floats += work.parts > 1 ? Partial::floats(work.queries, width) : 0;
    thread_local Buffer split_results;
    float* memory = split_results.reserve(floats);
    std::vector<Partial> partials;
    partials.reserve(works.size());
    for (const Work& work : works) {
        const int queries = work.parts > 1 ? work.queries : 0;
        partials.emplace_back(memory, queries, width);
        memory += Partial::floats(queries, width);
    }

    run_tasks(works.size(), threads > 1 ? call.threads : 1, [&](size_t i) {
        const Work& work = works[i];
        if (work.parts > 1) return attend(call, work, partials[i]);
        const Partial result(thread_scratch().result.reserve(Partial::floats(work.queries, width)), work.queries,
                             width);
        attend(call, work, result);
        finish(call, work, &result);
    });
    for (size_t i = 0; i < works.size(); i += works[i].parts)
        if (works[i].parts > 1) finish(call, works[i], &partials[i]);
}

} // namespace kvfold
