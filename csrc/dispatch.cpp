// Chooses among the builds of kernel.cpp by what the CPU that runs them can do.
#include "dispatch.hpp"

#include <stdexcept>
#include <utility>

namespace kvfold {

void attend_avx512(const Task&);
void attend_avx512bw(const Task&);
void attend_avx2(const Task&);
void attend_neon(const Task&);
void attend_portable(const Task&);

namespace {

using Kernels = std::vector<std::pair<std::string, Kernel>>;

const Kernels& usable_kernels() {
    static const Kernels usable = [] {
        Kernels found;
#if defined(KVFOLD_HAS_X86)
        // Every CPU with AVX2 and FMA also has F16C, which older compilers cannot ask about.
        const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
        const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                            __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
        if (avx512 && __builtin_cpu_supports("avx512vnni")) found.emplace_back("cpu-avx512", attend_avx512);
        if (avx512) found.emplace_back("cpu-avx512bw", attend_avx512bw);
        if (avx2) found.emplace_back("cpu-avx2", attend_avx2);
#elif defined(KVFOLD_HAS_NEON)
        found.emplace_back("cpu-neon", attend_neon);
#endif
        found.emplace_back("cpu-portable", attend_portable);
        return found;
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
