#include "decoder/experts.hpp"

#include <cmath>

#include "tasks.hpp"
#include "weights/convert.hpp"

namespace kvfold {
namespace {

// One of the experts that a token goes through.
struct Route {
    int expert;
    float weight;
    int row; // of the token's copy, once the copies are sorted by expert
};

void compute_logits(const Kernel& kernel, Weights router, const float* hidden, int tokens, Activations& logits,
                    int threads) {
    std::vector<float> padded;
    if (router.outputs < kCodeBlock) { // which is the least that a linear layer has
        padded.resize(size_t{kCodeBlock} * router.inputs);
        widen_rows(kernel, router, 0, router.outputs, padded.data());
        router = {reinterpret_cast<const uint8_t*>(padded.data()), Kind::float32, kCodeBlock, router.inputs};
    }
    logits.resize(tokens, router.outputs);
    linear(kernel, hidden, tokens, {{router, logits[0]}}, threads);
}

// Fills one token's routes, and overwrites its logits. A NaN among them makes every weight NaN.
void choose_routes(const Experts& experts, float* logits, std::span<Route> routes) {
    float* const end = logits + experts.count();
    const float peak = *std::max_element(logits, end);
    float total = 0, chosen_total = 0;
    for (float* logit = logits; logit < end; ++logit) total += * logit = std::exp(*logit - peak);
    for (Route& route : routes) {
        float* best = std::max_element(logits, end);
        route = {.expert = int(best - logits), .weight = *best / total};
        chosen_total += route.weight;
        *best = -1;
    }
    if (experts.renormalises)
        for (Route& route : routes) route.weight /= chosen_total;
}

// Gives each route its row, and returns the chosen experts with their rows.
std::vector<MlpRows> sort_by_expert(const Experts& experts, std::vector<Route>& routes) {
    std::vector<int> counts(experts.count()), first_rows(experts.count());
    for (Route& route : routes) route.row = counts[route.expert]++;
    std::vector<MlpRows> chosen;
    for (int expert = 0, row = 0; expert < experts.count(); row += counts[expert++]) {
        first_rows[expert] = row;
        if (counts[expert]) chosen.push_back({experts.expert(expert), {row, row + counts[expert]}});
    }
    for (Route& route : routes) route.row += first_rows[route.expert];
    return chosen;
}

} // namespace

void Experts::check(int hidden_size) const {
    router.check(count(), hidden_size), down.check();
    require(int64_t{count()} * std::max(2 * down.inputs, hidden_size) <= kMaxFeatures,
            "a layer's experts have at most 2^20 outputs in all");
    gate_up.check(count() * 2 * down.inputs, hidden_size), down.check(count() * hidden_size, down.inputs);
    require(!router.bias && top_k > 0 && top_k <= count(), "a router has no bias, and chooses some of its experts");
}

Mlp Experts::expert(int index) const {
    const int width = down.inputs, hidden_size = router.inputs;
    return {.gate = gate_up.slice(2 * index * width, width),
            .up = gate_up.slice((2 * index + 1) * width, width),
            .down = down.slice(index * hidden_size, hidden_size),
            .activation = activation};
}

void Experts::run(const Kernel& kernel, float* hidden, int tokens, MlpBuffers& buffers, int threads) const {
    const int64_t width = router.inputs;
    std::vector<Route> routes(size_t(tokens) * top_k);
    const auto routes_of = [&](int64_t token) { return std::span(routes).subspan(token * top_k, top_k); };
    compute_logits(kernel, router, hidden, tokens, buffers.router_logits, threads);
    run_each(tokens, int64_t{count()} * top_k, threads,
             [&](int64_t token) { choose_routes(*this, buffers.router_logits[token], routes_of(token)); });
    const std::vector<MlpRows> chosen = sort_by_expert(*this, routes);

    Activations& routed = buffers.routed;
    routed.resize(routes.size(), width);
    run_each(routes.size(), width, threads,
             [&](int64_t route) { std::copy_n(hidden + route / top_k * width, width, routed[routes[route].row]); });
    run_mlps(kernel, chosen, routed[0], buffers, threads);
    run_each(tokens, width * top_k, threads, [&](int64_t token) {
        float* sum = hidden + token * width;
        std::fill_n(sum, width, 0.0f);
        for (const Route route : routes_of(token)) {
            const float* output = routed[route.row];
            for (int64_t i = 0; i < width; ++i) sum[i] += route.weight * output[i];
        }
    });
}

} // namespace kvfold
