// Chooses among the builds of kernel.cpp by what the CPU that runs them can do.
#include "isa/dispatch.hpp"

#include <stdexcept>
#include <utility>

namespace kvfold {

extern const Kernel kernel_avx512, kernel_avx512bw, kernel_avx2, kernel_neon, kernel_portable;

namespace {

using Kernels = std::vector<std::pair<std::string, Kernel>>;

#if defined(__x86_64__)
// Every CPU with AVX2 and FMA also has F16C, which older compilers cannot ask about.
[[maybe_unused]] bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

[[maybe_unused]] bool has_avx512() {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

const Kernels& usable_kernels() {
    static const Kernels usable = [] {
        Kernels kernels;
#if defined(KVFOLD_HAS_avx512)
        if (has_avx512() && __builtin_cpu_supports("avx512vnni")) kernels.emplace_back("cpu-avx512", kernel_avx512);
#endif
#if defined(KVFOLD_HAS_avx512bw)
        if (has_avx512()) kernels.emplace_back("cpu-avx512bw", kernel_avx512bw);
#endif
#if defined(KVFOLD_HAS_avx2)
        if (has_avx2()) kernels.emplace_back("cpu-avx2", kernel_avx2);
#endif
#if defined(KVFOLD_HAS_neon)
        kernels.emplace_back("cpu-neon", kernel_neon);
#endif
#if defined(KVFOLD_HAS_portable)
        kernels.emplace_back("cpu-portable", kernel_portable);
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
