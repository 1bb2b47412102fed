// Copies tokens out of their pages as float32, so that a passage can be reused at another place in a prompt.
#pragma once

#include "attention/tables.hpp"

namespace kvfold {

// A rotation of the leading channels by the same angles for every token.
struct Rotation {
    const float* cos = nullptr; // [pairs]
    const float* sin = nullptr;
    int pairs = 0;
    bool interleaved = false; // whether a pair is two neighbours, or one channel from each half
};

struct ReadCall {
    int begin, count;    // of each head's tokens
    float* output;       // [heads, count, head_dim]
    int64_t head_stride; // in floats
    Rotation rotation;
    int threads;
};

// Throws std::invalid_argument unless every head has these tokens, in memory and in no coded format.
void read_tokens(Kernel kernel, const PageSpans& spans, const ReadCall& call);

} // namespace kvfold
