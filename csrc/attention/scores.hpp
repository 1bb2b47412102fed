// How much attention each key gets from some queries, for eviction, without a matrix of weights.
#pragma once

#include "attention/tables.hpp"

namespace kvfold {

struct ScoresCall {
    size_t heads;
    int tokens;
    int group;
    const float* queries;     // [heads, tokens, group, head_dim], already scaled
    const float* log_sum_exp; // [heads, tokens, group]
    const int32_t* visible;   // [heads, tokens, 2]: the begin and the end of the keys that a token's queries see
    float softcap;
    Reduction kind;
    float* output; // [heads, columns], zeroed
    size_t columns;
    int threads;
    const PageSpans* latents = nullptr; // in MLA: the values, which the rest of each query is scored against
};

// Throws std::invalid_argument if the call does not fit the tables.
void attention_scores(Kernel kernel, const PageSpans& keys, const ScoresCall& call);

} // namespace kvfold
