// Tasks are ranges of keys, so that no two threads write to the same entry.
#include "attention/scores.hpp"

#include "offload/fetch.hpp"

namespace kvfold {
namespace {

struct KeyRange {
    size_t head;
    int begin, end;
};

void score_range(Kernel kernel, const PageSpans& keys, const ScoresCall& call, const KeyRange& range, Bytes buffer) {
    Scratch& scratch = thread_scratch();
    const int latent_width = call.latents ? call.latents->width() : 0, width = keys.width() + latent_width;
    const int step = std::max(1, kTaskQueries / call.group);
    for (int first = 0; first < call.tokens; first += step) {
        const size_t first_token = range.head * call.tokens + first;
        int begin = range.end, end = range.begin;
        scratch.queries.clear();
        for (size_t token = first_token; token < first_token + std::min(step, call.tokens - first); ++token) {
            const int low = std::clamp(call.visible[2 * token], range.begin, range.end);
            const int high = std::clamp(call.visible[2 * token + 1], low, range.end);
            if (low < high) begin = std::min(begin, low), end = std::max(end, high);
            for (size_t q = token * call.group; q < (token + 1) * call.group; ++q)
                scratch.queries.push_back({reinterpret_cast<const uint8_t*>(call.queries + q * width), low, high});
        }
        if (begin >= end) continue;
        const size_t count = scratch.queries.size();
        Coldness is_cold{false};
        Fetcher(kernel, keys, call.latents, range.head, buffer, is_cold).stream({begin, end}, [&](Range tile) {
            kernel.attend({.queries = scratch.queries.data(),
                           .query_count = int(count),
                           .query_kind = Kind::float32,
                           .keys = scratch.keys.data(),
                           .key_pieces = int(scratch.keys.size()),
                           .values = scratch.values.data(),
                           .first_key = tile.begin,
                           .key_width = keys.width(),
                           .value_width = latent_width,
                           .scale = 1.0f,
                           .softcap = call.softcap,
                           .scaled_queries = scratch.scaled_queries.reserve(count * width),
                           .scores = scratch.scores.reserve(2 * count * kScoreStride),
                           .tiles = scratch.tiles.reserve(2 * kPieceTokens * width),
                           .key_scores = call.output + range.head * call.columns,
                           .log_sum_exp = call.log_sum_exp + first_token * call.group,
                           .reduction = call.kind,
                           .is_latent = call.latents != nullptr});
        });
    }
}

} // namespace

void attention_scores(Kernel kernel, const PageSpans& keys, const ScoresCall& call) {
    require(keys.heads() == call.heads, "the tables do not match the number of heads");
    require(call.tokens >= 0 && call.group > 0 && call.softcap >= 0 && call.threads > 0 &&
                call.kind >= Reduction::sum && call.kind <= Reduction::votes,
            "an option of the attention scores is out of range");
    require(!keys.is_coded() && (!call.latents || (!call.latents->is_coded() && call.latents->heads() == call.heads)),
            "coded pages have no attention scores, and latents need the keys' heads");
    std::vector<KeyRange> ranges;
    int64_t cost = 0;
    for (size_t head = 0; head < call.heads; ++head) {
        const int length = keys.length(head);
        require(!call.latents || call.latents->length(head) == length, "a head's keys and latents differ in number");
        require(size_t(length) <= call.columns, "the output is shorter than a head");
        for (int begin = 0; begin < length; begin += kBlockTokens)
            ranges.push_back({head, begin, std::min(length, begin + kBlockTokens)});
        cost += int64_t{length} * call.tokens;
    }
    const size_t least = Fetcher::least_bytes(keys);
    std::vector<uint8_t> buffer(least * call.threads);
    run_sharing(ranges.size(), cost >= 2 * kLeastSharedCost ? call.threads : 1, {buffer.data(), buffer.size()}, least,
                [&](size_t i, Bytes slice) { score_range(kernel, keys, call, ranges[i], slice); });
}

} // namespace kvfold
