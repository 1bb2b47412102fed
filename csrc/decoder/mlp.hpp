// The gated MLP of a decoder layer.
#pragma once

#include "decoder/activations.hpp"
#include "decoder/linear.hpp"

namespace kvfold {

// Scratch memory, which the layers of one step share.
struct MlpBuffers {
    Activations gate, up;
    Activations router_logits, routed; // for experts
};

// down(activation(gate(x)) * up(x))
struct Mlp {
    Weights gate, up, down;
    Activation activation;

    // Throws std::invalid_argument unless the shapes fit together, and fit this hidden size.
    void check(int hidden_size) const;

    // The neurons that one token goes through.
    int64_t active_width() const { return gate.outputs; }

    // Replaces `hidden` [tokens, hidden size] by the MLP's output.
    void run(const Kernel& kernel, float* hidden, int tokens, MlpBuffers& buffers, int threads) const;
};

// An MLP, and the rows that go through it.
struct MlpRows {
    Mlp mlp;
    RowRange rows;
};

// Replaces each range of `hidden` by the output of its MLP, with the rounds of tasks that one MLP takes. The MLPs have
// one shape and activation, and their ranges follow each other from row 0.
void run_mlps(const Kernel& kernel, std::span<const MlpRows> mlps, float* hidden, MlpBuffers& buffers, int threads);

} // namespace kvfold
