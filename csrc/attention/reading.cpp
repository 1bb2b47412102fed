#include "attention/reading.hpp"

#include "tasks.hpp"

namespace kvfold {
namespace {

template <int Step> void rotate(const Rotation& rotation, float* __restrict first, float* __restrict second) {
    for (int pair = 0; pair < rotation.pairs; ++pair) {
        const float x = first[pair * Step], y = second[pair * Step];
        first[pair * Step] = x * rotation.cos[pair] - y * rotation.sin[pair];
        second[pair * Step] = y * rotation.cos[pair] + x * rotation.sin[pair];
    }
}

} // namespace

void read_tokens(Kernel kernel, const PageSpans& spans, const ReadCall& call) {
    const int width = spans.width();
    require(spans.is_resident() && !spans.is_coded(), "only pages in memory that need no program can be read");
    require(call.begin >= 0 && call.count >= 0 && call.threads > 0 && call.rotation.pairs <= width / 2,
            "an option of the read is out of range");
    for (size_t head = 0; head < spans.heads(); ++head)
        require(int64_t{call.begin} + call.count <= spans.length(head), "a head lacks the tokens to read");
    run_tasks(spans.heads(), call.threads, [&](size_t head) {
        Scratch& scratch = thread_scratch();
        scratch.keys.clear();
        spans.list_pieces(head, call.begin, call.begin + call.count, scratch.keys);
        link_prefetches(scratch.keys);
        float* row = call.output + int64_t(head) * call.head_stride;
        for (const Piece& piece : scratch.keys) {
            kernel.unpack(piece, scratch.tiles.reserve(2 * kMaxPageTokens * width), row);
            for (int token = 0; token < piece.count; ++token, row += width) {
                if (call.rotation.interleaved) rotate<2>(call.rotation, row, row + 1);
                else rotate<1>(call.rotation, row, row + call.rotation.pairs);
            }
        }
    });
}

} // namespace kvfold
