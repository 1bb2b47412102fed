// Divides a call into tasks, runs them on OpenMP's threads, and merges split keys by log-sum-exp.
#include "attention/attention.hpp"

#include <algorithm>
#include <cmath>
#include <list>

#include "attention/work.hpp"

namespace kvfold {
namespace {

constexpr int kScanBlocks = 16;
constexpr int kLeastSplitKeys = 320; // a shorter range costs more to merge than it saves

float log_add_exp(float a, float b) { return std::max(a, b) + std::log1p(std::exp(-std::abs(a - b))); }

} // namespace

AttentionMetadata::AttentionMetadata(Kernel kernel, PageSpans keys, PageSpans values, std::vector<Sequence> sequences,
                                     int layers, int kv_heads, int window, std::vector<int32_t> first_visible,
                                     FetchOptions fetch_options, bool is_latent,
                                     std::optional<Verification> verification, Biases biases)
    : kernel_(kernel), keys_(std::move(keys)), values_(std::move(values)), sequences_(std::move(sequences)),
      layers_(layers), kv_heads_(kv_heads), window_(window), first_visible_(std::move(first_visible)),
      fetch_options_(std::move(fetch_options)), is_latent_(is_latent), verification_(std::move(verification)),
      biases_(std::move(biases)) {
    require(layers > 0 && kv_heads > 0 && window >= 0, "attention needs layers, heads and a window of 0 or more");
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
    const bool is_coded = keys_.is_coded() || values_.is_coded();
    require(!is_coded || (keys_.is_resident() && values_.is_resident() && !is_latent),
            "coded pages lie in memory, and are not latent");
    require(!fetch_options_.index || !(is_coded || is_latent), "coded and latent heads have no index");
    require(!biases_.heads() || (biases_.heads() == heads && !fetch_options_.index),
            "biases need all heads, and go with no index");
    for (size_t head = 0; head < biases_.heads(); ++head)
        require(biases_.length(head) <= keys_.length(head), "a head has more biases than keys");
    if (fetch_options_.index) fetch_options_.index->check(keys_);
    if (verification_ && verification_->draft_pages)
        for (const PageSpans* side : {&verification_->draft_pages->keys, &verification_->draft_pages->values})
            require(side->heads() == heads && side->is_resident(), "a draft cache needs all heads, in memory");
}

void AttentionMetadata::check(const Call& call) const {
    const int64_t *queries = call.queries.shape, *keys = call.keys.shape, *values = call.values.shape;
    require(call.layer >= 0 && call.layer < layers_, "the layer is not in the attention metadata");
    require(std::equal(keys, keys + 3, values), "keys and values differ in shape");
    require(keys[1] == kv_heads_, "the number of KV heads differs from the metadata's");
    require(queries[0] == keys[0] && queries[2] <= keys[2], "the queries do not match the keys' rows and tokens");
    require(queries[1] > 0 && queries[1] % kv_heads_ == 0, "the query heads are not a multiple of the KV heads");
    require(queries[3] == query_width() && keys[3] == keys_.width() && values[3] == values_.width(),
            "a head_dim differs from the metadata's");
    require(!call.sparsity || !biases_.heads(), "a sparse pattern takes no biases");
    require(call.softcap >= 0 && call.threads > 0, "the soft cap or the number of threads is out of range");
    for (const Sequence& sequence : sequences_)
        require(sequence.row < keys[0] && int64_t{sequence.start} + sequence.count <= keys[2],
                "a sequence lies outside the tensors");
    if (!call.query_tokens) return;
    // A window must be so wide that it hides nothing, since it would count from the wrong token.
    require(sequences_.size() == 1 && sequences_[0].count == keys[2] && !call.sparsity && !verification_ &&
                !fetch_options_.index && (!window_ || keys_.length(0) + keys[2] <= window_),
            "query tokens need one whole row, in which each query sees all the keys before it");
    for (int64_t i = 0, previous = -1; i < queries[2]; previous = call.query_tokens[i++])
        require(call.query_tokens[i] > previous && call.query_tokens[i] < keys[2],
                "query tokens must rise within the row");
}

int AttentionMetadata::first_visible(size_t head, int token) const {
    const int diagonal = keys_.length(head) + token;
    if (!first_visible_.empty()) return std::clamp(first_visible_[head * most_tokens_ + token], 0, diagonal);
    return window_ > 0 ? std::max(0, diagonal + 1 - window_) : 0;
}

std::vector<AttentionMetadata::Work> AttentionMetadata::divide(const Call& call, int& threads) const {
    const int group = int(call.queries.shape[1] / kv_heads_);
    const int step = std::max(1, kTaskQueries / group);
    const int without_query = int(call.keys.shape[2] - call.queries.shape[2]);
    std::vector<Work> whole;
    int64_t cost = 0, all_keys = 0;
    for (size_t s = 0; s < sequences_.size(); ++s) {
        if (selects(call, s)) continue;
        const Sequence& sequence = sequences_[s];
        const int first = std::max(0, without_query - sequence.start);
        for (int kv_head = 0; kv_head < kv_heads_; ++kv_head) {
            const size_t head = (s * layers_ + call.layer) * kv_heads_ + kv_head;
            // Later tokens see more keys. They go first, so that the threads end on small tasks.
            for (int last = sequence.count; last > first; last -= step) {
                const int token = std::max(first, last - step);
                const bool is_decode = decodes(sequence);
                const int new_keys = fetch_options_.stored_only ? 0 : call.own_token(last - 1) + !is_decode;
                const int begin = first_visible(head, token), end = keys_.length(head) + new_keys;
                if (begin >= end && !is_decode) continue;
                whole.push_back({.sequence = &sequence,
                                 .head = head,
                                 .kv_head = kv_head,
                                 .first_token = token,
                                 .tokens = last - token,
                                 .queries = (last - token) * group,
                                 .begin = begin,
                                 .end = end,
                                 .parts = 1,
                                 .is_decode = is_decode});
                cost += whole.back().cost(), all_keys += end - begin;
            }
        }
    }
    threads = int(std::clamp<int64_t>(cost / least_shared(kLeastSharedCost), 1, call.threads));

    // Few heads on many threads are cut finer, but not below a page, so that no part is empty.
    const int least = int(std::clamp<int64_t>(all_keys / (kTasksPerThread * threads), kMaxPageTokens, kLeastSplitKeys));
    std::vector<Work> works;
    for (Work rest : whole) {
        if (rest.is_decode || threads == 1) {
            if (rest.is_decode) split_decode(rest, call.threads, works);
            else works.push_back(rest);
            cost = std::max(cost - rest.cost(), int64_t{1});
            continue;
        }
        // Each part is a share of what is left, so the threads end together even if one of them is slowed down.
        const size_t first = works.size();
        while (rest.begin < rest.end) {
            const int keys = rest.end - rest.begin;
            const double share = double(keys) * cost / rest.cost() / (1.5 * threads);
            const int wanted = int(std::clamp<double>(share, std::min(keys, least), keys));
            Work part = rest;
            part.part = int(works.size() - first);
            if (keys - wanted >= least) part.end = keys_.page_start(rest.head, rest.begin + wanted);
            works.push_back(part);
            cost = std::max(cost - part.cost(), int64_t{1});
            rest.begin = part.end;
        }
        for (size_t i = first; i < works.size(); ++i) works[i].parts = int(works.size() - first);
    }
    return works;
}

void AttentionMetadata::list_queries(const Call& call, const Work& work) const {
    std::vector<Query>& queries = thread_scratch().queries;
    const Sequence& sequence = *work.sequence;
    const int group = work.queries / work.tokens;
    const int first_query = sequence.start - int(call.keys.shape[2] - call.queries.shape[2]);
    queries.clear();
    for (int token = work.first_token; token < work.first_token + work.tokens; ++token)
        for (int head = work.kv_head * group; head < (work.kv_head + 1) * group; ++head)
            queries.push_back({address(call.queries, sequence.row, head, first_query + token),
                               first_visible(work.head, token),
                               keys_.length(work.head) + call.own_token(token) + (work.is_decode ? 0 : 1)});
}

// Runs the kernel on the queries and the pieces that the thread's scratch memory lists.
void AttentionMetadata::attend_pieces(const Call& call, const Work& work, int first_key, const Partial& result) const {
    Scratch& scratch = thread_scratch();
    const size_t queries = work.queries;
    float* key_logits = work.top_tokens ? scratch.key_logits.reserve(work.end - first_key + kScoreSlack) : nullptr;
    const int biased_end = std::min(biases_.length(work.head), work.end);
    const float* biases =
        first_key < biased_end ? biases_.read(kernel_, work.head, first_key, biased_end, scratch.biases) : nullptr;
    kernel_.attend({.queries = scratch.queries.data(),
                    .query_count = work.queries,
                    .query_kind = call.queries.kind,
                    .keys = scratch.keys.data(),
                    .key_pieces = int(scratch.keys.size()),
                    .values = scratch.values.data(),
                    .first_key = first_key,
                    .key_width = keys_.width(),
                    .value_width = values_.width(),
                    .scale = call.scale,
                    .softcap = call.softcap,
                    .scaled_queries = scratch.scaled_queries.reserve(queries * query_width()),
                    .scores = scratch.scores.reserve(queries * kScoreStride * (1 + is_latent_)),
                    .tiles = scratch.tiles.reserve(tile_floats(keys_, values_)),
                    .block_sums = scratch.block_sums.reserve(queries * values_.width()),
                    .weighted = result.weighted,
                    .peak = result.peak,
                    .total = result.total,
                    .is_latent = is_latent_,
                    .dilation = work.dilation,
                    .step_queries = work.is_decode ? work.queries / work.tokens : 0,
                    .key_logits = key_logits,
                    .biases = biases,
                    .bias_count = biased_end - first_key});
    if (key_logits) work.top_tokens->offer(scratch.keys, scratch.values, first_key, key_logits);
}

// Attends to the listed pieces, which end with the stored tokens or with the work, and to the new tokens after them.
void AttentionMetadata::attend_to_end(const Call& call, const Work& work, int first_key, const Partial& result) const {
    Scratch& scratch = thread_scratch();
    const Sequence& sequence = *work.sequence;
    const Format new_keys{call.keys.kind, 0, kPieceTokens, keys_.width(), 0};
    const Format new_values{call.values.kind, 0, kPieceTokens, values_.width(), 0};
    const int stored = keys_.length(work.head), begin = std::max(work.begin - stored, 0), end = work.end - stored;
    if (work.is_decode && begin < end) {
        list_as_stored(call, work, begin, end);
    } else {
        list_new(new_keys, call.keys.strides[2], address(call.keys, sequence.row, work.kv_head, sequence.start), begin,
                 end, scratch.keys);
        list_new(new_values, call.values.strides[2], address(call.values, sequence.row, work.kv_head, sequence.start),
                 begin, end, scratch.values);
    }
    link_prefetches(scratch.keys), link_prefetches(scratch.values);
    attend_pieces(call, work, first_key, result);
}

void AttentionMetadata::attend(const Call& call, const Work& work, Bytes buffer, const Partial& result) const {
    result.clear(work.queries, values_.width());
    list_queries(call, work);
    attend_range(call, work, buffer, result);
}

// Attends with the listed queries to the work's keys, resident or offloaded.
void AttentionMetadata::attend_range(const Call& call, const Work& work, Bytes buffer, const Partial& result) const {
    Scratch& scratch = thread_scratch();
    if (keys_.is_resident() && values_.is_resident()) {
        scratch.keys.clear(), scratch.values.clear();
        keys_.list_pieces(work.head, work.begin, work.end, scratch.keys);
        values_.list_pieces(work.head, work.begin, work.end, scratch.values);
        return attend_to_end(call, work, work.begin, result);
    }
    const Range range{work.begin, std::min(work.end, keys_.length(work.head))};
    bool has_ended = false;
    Fetcher(kernel_, keys_, &values_, work.head, buffer, is_cold_).stream(range, [&](Range tile) {
        has_ended = tile.end == range.end;
        has_ended ? attend_to_end(call, work, tile.begin, result) : attend_pieces(call, work, tile.begin, result);
    });
    if (!has_ended) attend_to_end(call, work, std::max(range.begin, range.end), result);
    // The disk can start on the next layer while the model finishes this one.
    if (is_cold_ && call.layer + 1 < layers_ && work.first_token == 0) {
        const size_t next = work.head + kv_heads_;
        Fetcher(kernel_, keys_, &values_, next, buffer, is_cold_)
            .read_ahead({work.begin, std::min(work.end, keys_.length(next))});
    }
}

// Attends to these ranges of stored tokens, all of which the work's one token sees.
void AttentionMetadata::gather(const Call& call, const Work& work, const Range* first, const Range* last, Bytes buffer,
                               const Partial& result) const {
    result.clear(work.queries, values_.width());
    list_queries(call, work);
    // A tile's tokens count as consecutive from its first one on, which keeps them among those that are visible.
    Fetcher(kernel_, keys_, &values_, work.head, buffer, is_cold_)
        .gather(first, last, fetch_options_.index->kept(work.head),
                [&](Range tile) { attend_pieces(call, work, tile.begin, result); });
}

// Merges the work's partial results and the sink logits, and writes the output and the log-sum-exp.
void AttentionMetadata::finish(const Call& call, const Work& work, const Partial* parts) const {
    const int group = work.queries / work.tokens, width = values_.width();
    const int64_t* shape = call.queries.shape;
    const int64_t first_query = work.sequence->start + work.first_token - (call.keys.shape[2] - shape[2]);
    if (work.is_decode) attend_to_self(call, work, parts[work.parts - 1]);
    for (int q = 0; q < work.queries; ++q) {
        const int head = int(work.kv_head * shape[1] / kv_heads_) + work.skipped_heads + q % group;
        const int64_t place = (work.sequence->row * shape[2] + first_query + q / group) * shape[1] + head;
        float peak = call.sink_logits ? call.sink_logits[head] : parts[0].peak[q];
        for (int part = 0; part < work.parts; ++part) peak = std::max(peak, parts[part].peak[q]);
        const auto decay = [peak](float other) { return other == peak ? 1.0f : std::exp(other - peak); };
        float total = call.sink_logits ? decay(call.sink_logits[head]) : 0.0f;
        for (int part = 0; part < work.parts; ++part) total += parts[part].total[q] * decay(parts[part].peak[q]);
        float* output = call.output + place * width;
        std::fill_n(output, width, 0.0f);
        for (int part = 0; total != 0 && part < work.parts; ++part) {
            const float share = decay(parts[part].peak[q]) / total;
            const float* weighted = parts[part].weighted + size_t(q) * width;
            for (int c = 0; c < width; ++c) output[c] += share * weighted[c];
        }
        if (call.log_sum_exp) call.log_sum_exp[place] = peak + std::log(total);
    }
}

void AttentionMetadata::run(const Call& call) const {
    check(call);
    if (call.sparsity) return run_sparse(call);
    run_dense(call);
    for (size_t sequence = 0; sequence < sequences_.size(); ++sequence)
        if (selects(call, sequence)) run_selecting(call, sequence);
}

void AttentionMetadata::run_dense(const Call& call) const {
    int threads = 1;
    std::vector<Work> works = divide(call, threads);
    const int width = values_.width();

    std::list<TopTokens> top_tokens;
    const DraftPages* draft_pages =
        verification_ && verification_->draft_pages ? &*verification_->draft_pages : nullptr;
    for (Work& work : works) {
        const int count = work.sequence->count;
        if (!draft_pages || !draft_pages->keys.length(work.head) || work.first_token + work.tokens < count) continue;
        if (work.part == 0) top_tokens.emplace_back(*draft_pages, work.head, keys_.length(work.head), count);
        work.top_tokens = &top_tokens.back();
    }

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

    // The thread that ends a work's last part merges them all.
    std::vector<std::atomic<int>> ended_parts(works.size());
    const auto attend_part = [&](size_t i, Bytes buffer) {
        attend(call, works[i], buffer, partials[i]);
        const size_t first = i - works[i].part;
        if (++ended_parts[first] == works[i].parts) finish(call, works[first], &partials[first]);
    };
    const size_t least = Fetcher::least_bytes(keys_);
    run_sharing(works.size(), threads > 1 ? call.threads : 1, fetch_options_.buffer, least,
                [&](size_t i, Bytes buffer) {
                    const Work& work = works[i];
                    if (work.parts > 1) return attend_part(i, buffer);
                    const Partial result(thread_scratch().result.reserve(Partial::floats(work.queries, width)),
                                         work.queries, width);
                    attend(call, work, buffer, result);
                    finish(call, work, &result);
                });
}

bool AttentionMetadata::selects(const Call& call, size_t sequence) const {
    const Sequence& new_tokens = sequences_[sequence];
    if (!fetch_options_.index || new_tokens.count != 1 || new_tokens.start < call.keys.shape[2] - call.queries.shape[2])
        return false;
    const size_t first = (sequence * layers_ + call.layer) * kv_heads_;
    for (size_t head = first; head < first + kv_heads_; ++head)
        if (fetch_options_.index->candidates(head, first_visible(head, 0)).end) return true;
    return false;
}

// Three rounds: scan the summaries and attend to what has none; choose; fetch and attend to the chosen.
void AttentionMetadata::run_selecting(const Call& call, size_t sequence) const {
    const int group = int(call.queries.shape[1] / kv_heads_), width = values_.width();
    const int shares = call.threads == 1 ? 1 : std::min((6 * call.threads + kv_heads_ - 1) / kv_heads_, 8),
              parts = 1 + shares;
    const size_t floats = Partial::floats(group, width), least = Fetcher::least_bytes(keys_);
    std::vector<float> memory(floats * parts * kv_heads_);
    std::vector<Partial> partials;
    for (size_t i = 0; i < memory.size(); i += floats) partials.emplace_back(&memory[i], group, width);

    std::vector<Work> works;
    std::vector<Range> candidates;
    std::vector<std::optional<Choice>> choices(kv_heads_);
    size_t used = 0;
    for (int h = 0; h < kv_heads_; ++h) {
        const size_t head = (sequence * layers_ + call.layer) * kv_heads_ + h;
        works.push_back({.sequence = &sequences_[sequence],
                         .head = head,
                         .kv_head = h,
                         .first_token = 0,
                         .tokens = 1,
                         .queries = group,
                         .begin = first_visible(head, 0),
                         .end = keys_.length(head) + 1,
                         .parts = parts});
        candidates.push_back(fetch_options_.index->candidates(head, works[h].begin));
        if (!candidates[h].end) continue;
        list_queries(call, works[h]);
        choices[h].emplace(*fetch_options_.index, head, candidates[h], thread_scratch().queries, call.queries.kind,
                           call.scale, call.softcap, used);
    }

    // Many short scans, so that the threads end together.
    std::vector<std::pair<int, int>> scans;
    for (int h = 0; h < kv_heads_; ++h)
        for (int block = 0; choices[h] && block < choices[h]->blocks(); block += kScanBlocks)
            scans.emplace_back(h, block);
    run_sharing(kv_heads_ + scans.size(), call.threads, fetch_options_.buffer, least, [&](size_t i, Bytes buffer) {
        if (i >= works.size()) {
            const auto [h, first] = scans[i - works.size()];
            return choices[h]->scan(kernel_, first, std::min(first + kScanBlocks, choices[h]->blocks()));
        }
        const int begin = works[i].begin, stored = works[i].end - 1;
        const Range others[] = {{begin, candidates[i].begin}, {std::max(begin, candidates[i].end), stored}};
        gather(call, works[i], others, others + 2, buffer, partials[i * parts]);
        attend_to_end(call, works[i], stored, partials[i * parts]);
    });

    std::vector<std::vector<Range>> chosen(kv_heads_);
    run_tasks(kv_heads_, call.threads, [&](size_t h) {
        if (!choices[h]) return;
        const Partial& seen = partials[h * parts];
        std::vector<float> others(group);
        for (int q = 0; q < group; ++q) {
            others[q] = seen.peak[q] + std::log(seen.total[q]);
            if (call.sink_logits) others[q] = log_add_exp(others[q], call.sink_logits[h * group + q]);
        }
        chosen[h] = choices[h]->choose(kernel_, others.data());
    });

    run_sharing(size_t(kv_heads_) * shares, call.threads, fetch_options_.buffer, least, [&](size_t i, Bytes buffer) {
        const size_t h = i / shares, share = i % shares, count = chosen[h].size();
        gather(call, works[h], chosen[h].data() + count * share / shares,
               chosen[h].data() + count * (share + 1) / shares, buffer, partials[h * parts + 1 + share]);
    });
    for (int h = 0; h < kv_heads_; ++h) finish(call, works[h], &partials[h * parts]);
}

} // namespace kvfold
