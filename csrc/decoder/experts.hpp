// A mixture of experts, as in Mixtral and Qwen3-MoE. It reads the weights of no expert that no token has chosen.
#pragma once

#include "decoder/mlp.hpp"

namespace kvfold {

// Each token goes through the `top_k` MLPs with the greatest router logits, weighted by the softmax of all logits.
struct Experts {
    Weights router;  // an output for each expert
    Weights gate_up; // expert after expert, the gate's outputs and then the up projection's
    Weights down;    // expert after expert
    Activation activation;
    int top_k;
    bool renormalises; // whether the chosen experts' weights are scaled to a sum of 1

    // These mean what they do for an Mlp.
    void check(int hidden_size) const;
    int64_t active_width() const { return int64_t{top_k} * down.inputs; }
    void run(const Kernel& kernel, float* hidden, int tokens, MlpBuffers& buffers, int threads) const;

    int count() const { return router.outputs; }
    Mlp expert(int index) const;
};

} // namespace kvfold
