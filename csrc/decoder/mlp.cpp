#include "decoder/mlp.hpp"

#include "tasks.hpp"

namespace kvfold {

void Mlp::check(int hidden_size) const {
    gate.check(gate.outputs, hidden_size), up.check(gate.outputs, hidden_size), down.check(hidden_size, gate.outputs);
}

void Mlp::run(const Kernel& kernel, float* hidden, int tokens, MlpBuffers& buffers, int threads) const {
    const MlpRows all{*this, {0, tokens}};
    run_mlps(kernel, {&all, 1}, hidden, buffers, threads);
}

void run_mlps(const Kernel& kernel, std::span<const MlpRows> mlps, float* hidden, MlpBuffers& buffers, int threads) {
    const int rows = mlps.back().rows.end, width = mlps[0].mlp.gate.outputs;
    buffers.gate.resize(rows, width), buffers.up.resize(rows, width);
    float *gate = buffers.gate[0], *up = buffers.up[0];
    std::vector<Projection> inward, outward;
    for (const auto& [mlp, range] : mlps) {
        inward.push_back({mlp.gate, gate, range});
        inward.push_back({mlp.up, up, range});
        outward.push_back({mlp.down, hidden, range});
    }
    linear(kernel, hidden, rows, inward, threads);
    run_ranges(int64_t{rows} * width / kCodeBlock, kCodeBlock, threads, [&](int64_t first, int64_t end) {
        kernel.apply_gate(mlps[0].mlp.activation, gate + first * kCodeBlock, up + first * kCodeBlock,
                          (end - first) * kCodeBlock);
    });
    linear(kernel, gate, rows, outward, threads);
}

} // namespace kvfold
