// Chooses among the builds of kernel.cpp by what the CPU that runs them can do.
#include "isa/dispatch.hpp"

#include <stdexcept>
#include <utility>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace kvfold {

extern const Kernel kernel_avx512, kernel_avx512bw, kernel_avx2, kernel_neon, kernel_portable;
extern const WeightKernel weights_avx512, weights_avx512bw, weights_avxvnni, weights_avx2, weights_sdot, weights_neon,
    weights_portable;

namespace {

using Kernels = std::vector<std::pair<std::string, Kernel>>;

#if defined(__x86_64__)
// Every CPU with AVX2 and FMA also has F16C, which older compilers cannot ask about.
[[maybe_unused]] bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

[[maybe_unused]] bool has_avx512() {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

[[maybe_unused]] bool has_avx_vnni() {
    unsigned features = 0, unused;
    return has_avx2() && __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features >> 4 & 1;
}
#elif defined(__aarch64__) && defined(__linux__)
[[maybe_unused]] bool has_sdot() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(__aarch64__)
[[maybe_unused]] bool has_sdot() { return true; } // as every one of Apple's does
#endif

const Kernels& usable_kernels() {
    static const Kernels usable = [] {
        Kernels kernels;
        const auto add = [&](const char* name, Kernel kernel, const WeightKernel& weights) {
            kernel.weights = &weights;
            kernels.emplace_back(name, kernel);
        };
#if defined(KVFOLD_HAS_avx512)
        if (has_avx512() && __builtin_cpu_supports("avx512vnni")) add("cpu-avx512", kernel_avx512, weights_avx512);
#endif
#if defined(KVFOLD_HAS_avx512bw)
        if (has_avx512()) add("cpu-avx512bw", kernel_avx512bw, weights_avx512bw);
#endif
#if defined(KVFOLD_HAS_avxvnni)
        if (kernels.empty() && has_avx_vnni()) add("cpu-avx2-vnni", kernel_avx2, weights_avxvnni);
#endif
#if defined(KVFOLD_HAS_avx2)
        if (has_avx2()) add("cpu-avx2", kernel_avx2, weights_avx2);
#endif
#if defined(KVFOLD_HAS_sdot)
        if (has_sdot()) add("cpu-neon-sdot", kernel_neon, weights_sdot);
#endif
#if defined(KVFOLD_HAS_neon)
        add("cpu-neon", kernel_neon, weights_neon);
#endif
#if defined(KVFOLD_HAS_portable)
        add("cpu-portable", kernel_portable, weights_portable);
#endif
        return kernels;
    }();
    return usable;
}

} // namespace

std::vector<std::string> kernel_names() {
    std::vector<std::string> names;
    for (const auto& entry : usable_kernels()) names.push_back(entry.first);
    return names;
}

Kernel find_kernel(const std::string& name) {
    for (const auto& entry : usable_kernels())
        if (entry.first == name) return entry.second;
    throw std::invalid_argument("this CPU cannot run the kernel " + name);
}

} // namespace kvfold
