// Vectors of the width that this translation unit is compiled for.
//
// Everything has internal linkage, and uses nothing from the standard library that the linker could share:
// an AVX-512 copy of a shared inline function would crash other CPUs.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#if defined(KVFOLD_AVX512) || defined(KVFOLD_AVX2)
#include <immintrin.h>
#elif defined(KVFOLD_NEON)
#include <arm_neon.h>
#endif

#define KVFOLD_INLINE inline __attribute__((always_inline))
#define KVFOLD_UNROLL _Pragma("GCC unroll 32")

namespace kvfold {
namespace {

#if defined(KVFOLD_AVX512)
#define KVFOLD_INTEGER_DOTS
constexpr int kLanes = 16;
constexpr int kAccumulators = 24;
#elif defined(KVFOLD_AVX2)
#define KVFOLD_INTEGER_DOTS
constexpr int kLanes = 8;
constexpr int kAccumulators = 12;
#elif defined(KVFOLD_NEON)
constexpr int kLanes = 4;
constexpr int kAccumulators = 24;
#else
constexpr int kLanes = 4;
constexpr int kAccumulators = 12;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Lanes = std::make_integer_sequence<int, kLanes>;

struct Half {
    uint16_t bits;
};
struct BrainHalf {
    uint16_t bits;
};

template <int N> struct Constant {
    static constexpr int value = N;
};

constexpr float kInfinity = __builtin_inff();

constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int larger(int a, int b) { return a > b ? a : b; }
constexpr int round_up(int n, int step) { return (n + step - 1) / step * step; }

template <class T> KVFOLD_INLINE T read(const void* from) {
    T value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
}

template <class T> KVFOLD_INLINE void store(void* to, T value) { __builtin_memcpy(to, &value, sizeof value); }

KVFOLD_INLINE Floats splat(float x) { return x - Floats{}; }
KVFOLD_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

template <int... I> KVFOLD_INLINE Ints count_up(std::integer_sequence<int, I...>) { return Ints{I...}; }
KVFOLD_INLINE Ints lane_numbers() { return count_up(Lanes{}); }

KVFOLD_INLINE Words load_shorts(const void* from) {
#if defined(KVFOLD_AVX512)
    return (Words)_mm512_cvtepu16_epi32(read<__m256i>(from));
#elif defined(KVFOLD_AVX2)
    return (Words)_mm256_cvtepu16_epi32(read<__m128i>(from));
#elif defined(KVFOLD_NEON)
    return (Words)vmovl_u16(read<uint16x4_t>(from));
#else
    return __builtin_convertvector(read<Shorts>(from), Words);
#endif
}

// For words below 65,536.
KVFOLD_INLINE void store_shorts(void* to, Words words) {
#if defined(KVFOLD_AVX2)
    store(to, _mm_packus_epi32(_mm256_castsi256_si128((__m256i)words), _mm256_extracti128_si256((__m256i)words, 1)));
#else
    store(to, __builtin_convertvector(words, Shorts));
#endif
}

KVFOLD_INLINE Floats load(const float* from) { return read<Floats>(from); }
KVFOLD_INLINE Floats load(const BrainHalf* from) { return (Floats)(load_shorts(from) << 16); }

KVFOLD_INLINE Floats load(const Half* from) {
#if defined(KVFOLD_AVX512)
    return _mm512_cvtph_ps(read<__m256i>(from));
#elif defined(KVFOLD_AVX2)
    return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(KVFOLD_NEON)
    return vcvt_f32_f16(read<float16x4_t>(from));
#else
    const Words half = load_shorts(from);
    const Ints magnitude = (Ints)(half & 0x7fff);
    const Ints normal = (magnitude << 13) + (112 << 23);
    const Ints subnormal = (Ints)(to_floats(magnitude) * 0x1p-24f);
    const Ints bits = magnitude < 0x400 ? subnormal : magnitude >= 0x7c00 ? normal | 0x7f800000 : normal;
    return (Floats)((Words)bits | (half & 0x8000) << 16);
#endif
}

// The bits of the nearest float16, with ties to even. It saturates.
KVFOLD_INLINE Words to_halves(Floats x) {
    Floats magnitude = (Floats)((Words)x & 0x7fffffff);
    magnitude = magnitude < 65504.0f ? magnitude : splat(65504.0f);
    const Words subnormal = (Words)(magnitude + 0.5f) - 0x3f000000; // the sum's last bit is worth 2^-24
    const Words normal = ((Words)magnitude - (112 << 23) + 0xfff + ((Words)magnitude >> 13 & 1)) >> 13;
    return (magnitude < 0x1p-14f ? subnormal : normal) | ((Words)x >> 16 & 0x8000);
}

// `Count` words, repeated until they fill the vector.
template <int Count> KVFOLD_INLINE Words load_repeated(const uint8_t* from) {
    if constexpr (Count >= kLanes) return read<Words>(from);
#if defined(KVFOLD_AVX512)
    else if constexpr (Count == 8) return (Words)_mm512_broadcast_i64x4(read<__m256i>(from));
    else if constexpr (Count == 4) return (Words)_mm512_broadcast_i32x4(read<__m128i>(from));
    else return (Words)_mm512_set1_epi64(read<int64_t>(from));
#elif defined(KVFOLD_AVX2)
    else if constexpr (Count == 4) return (Words)_mm256_broadcastsi128_si256(read<__m128i>(from));
    else return (Words)_mm256_set1_epi64x(read<int64_t>(from));
#else
    else {
        using Longs = uint64_t __attribute__((vector_size(16)));
        return (Words)(Longs{} + read<uint64_t>(from));
    }
#endif
}

KVFOLD_INLINE Floats max(Floats a, Floats b) {
#if defined(KVFOLD_AVX512)
    return _mm512_max_ps(a, b);
#elif defined(KVFOLD_AVX2)
    return _mm256_max_ps(a, b);
#elif defined(KVFOLD_NEON)
    return vmaxq_f32(a, b);
#else
    return a > b ? a : b;
#endif
}

// max(peak, |x|), for a peak that is not negative.
KVFOLD_INLINE Floats max_magnitude(Floats peak, Floats x) {
#if defined(KVFOLD_AVX512)
    return _mm512_range_ps(peak, x, 0b1011);
#else
    return max(peak, (Floats)((Ints)x & 0x7fffffff));
#endif
}

#if defined(KVFOLD_INTEGER_DOTS)
// 1 / x, to 0.04%.
KVFOLD_INLINE Floats rough_inverse(Floats x) {
#if defined(KVFOLD_AVX512)
    return _mm512_rcp14_ps(x);
#else
    return _mm256_rcp_ps(x);
#endif
}

// Adds to each lane the dot product of the two 16-bit integers that `a` and `b` hold there.
KVFOLD_INLINE Ints add_pair_dots(Ints sum, Words a, Words b) {
#if defined(__AVX512VNNI__)
    // With the intrinsic, GCC copies every accumulator twice in each round of the loop.
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#elif defined(KVFOLD_AVX512)
    return sum + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#else
    return sum + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#endif
}

// Rounds numbers of at most 32,767 in size and stores them as 16-bit integers.
KVFOLD_INLINE void store_rounded(int16_t* to, Floats x) {
#if defined(KVFOLD_AVX512)
    store(to, _mm512_cvtepi32_epi16((__m512i)(x + 0x1.8p23f)));
#else
    const __m256i whole = _mm256_cvtps_epi32(x);
    store(to, _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1)));
#endif
}
#endif

template <int... I> KVFOLD_INLINE Floats shuffle(Floats a, Floats b) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, I...);
#else
    return __builtin_shuffle(a, b, Ints{I...});
#endif
}

// The even (0) or odd (1) runs of lanes of `a`, then those of `b`.
template <int Odd, int Run = 1, int... I>
KVFOLD_INLINE Floats unzip(Floats a, Floats b, std::integer_sequence<int, I...>) {
    return shuffle<((I / Run * 2 + Odd) * Run + I % Run)...>(a, b);
}

template <int Distance, int... I> KVFOLD_INLINE Floats swap_lanes(Floats x, std::integer_sequence<int, I...>) {
    return shuffle<(I ^ Distance)...>(x, x);
}

struct Sum {
    static KVFOLD_INLINE Floats of(Floats a, Floats b) { return a + b; }
};
struct Max {
    static KVFOLD_INLINE Floats of(Floats a, Floats b) { return max(a, b); }
};

// Reduces every run of `Run` lanes, and leaves the result in each lane of the run.
template <class Op, int Run = kLanes> KVFOLD_INLINE Floats reduce(Floats x) {
    if constexpr (Run == 1) return x;
    else return reduce<Op, Run / 2>(Op::of(x, swap_lanes<Run / 2>(x, Lanes{})));
}

// Squeezes `Count` vectors into one: vector i is reduced to the i-th run of kLanes / Count lanes.
template <class Op, int Count> KVFOLD_INLINE Floats fold(const Floats* vectors) {
    if constexpr (Count == 1) return vectors[0];
    else {
        const Floats a = fold<Op, Count / 2>(vectors), b = fold<Op, Count / 2>(vectors + Count / 2);
        return Op::of(unzip<0>(a, b, Lanes{}), unzip<1>(a, b, Lanes{}));
    }
}

KVFOLD_INLINE void transpose(Floats (&square)[kLanes]) {
    KVFOLD_UNROLL
    for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
        Floats next[kLanes];
        KVFOLD_UNROLL
        for (int i = 0; i < kLanes / 2; ++i) {
            next[i] = unzip<0>(square[2 * i], square[2 * i + 1], Lanes{});
            next[i + kLanes / 2] = unzip<1>(square[2 * i], square[2 * i + 1], Lanes{});
        }
        KVFOLD_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = next[i];
    }
}

// Quarter j of vector i changes places with quarter i of vector j.
template <class Vector> KVFOLD_INLINE void transpose_quarters(Vector (&four)[4]) {
    const auto pick = [](auto odd, Vector a, Vector b) {
        return (Vector)unzip<odd.value, kLanes / 4>((Floats)a, (Floats)b, Lanes{});
    };
    KVFOLD_UNROLL
    for (int round = 0; round < 2; ++round) {
        const Vector a = four[0], b = four[1], c = four[2], d = four[3];
        four[0] = pick(Constant<0>{}, a, b), four[1] = pick(Constant<0>{}, c, d);
        four[2] = pick(Constant<1>{}, a, b), four[3] = pick(Constant<1>{}, c, d);
    }
}

// e^x for x <= 0, to about 2e-7. It is 0 below e^-50, so that no later product is a slow subnormal.
KVFOLD_INLINE Floats exp_negative(Floats x) {
    const Floats shifted = x * 1.44269504f + 0x1.8p23f; // its low bits hold round(x / ln 2)
    const Floats r = x - (shifted - 0x1.8p23f) * 0.693147181f;
    Floats series = r * 8.2903e-3f + 4.18979e-2f;
    series = series * r + 1.666764e-1f;
    series = series * r + 4.999915e-1f;
    series = series * r + 9.999997e-1f;
    series = series * r + 1.0f;
#if defined(KVFOLD_AVX512)
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-50.0f), _CMP_NLT_UQ), series, shifted - 0x1.8p23f);
#else
    const Floats power = (Floats)(((Words)shifted << 23) + 0x3f800000);
    return x < -50.0f ? Floats{} : series * power;
#endif
}

KVFOLD_INLINE Floats tanh(Floats x) {
    const Words sign = (Words)x & 0x80000000;
    const Floats decay = exp_negative((Floats)((Words)x ^ sign) * -2.0f);
    const Floats far = (Floats)((Words)((1.0f - decay) / (1.0f + decay)) | sign);
    // Near zero the subtraction above cancels, and the series is the more precise.
    const Floats square = x * x;
    const Floats near = x + x * square * (-1.0f / 3 + square * (2.0f / 15 + square * (-17.0f / 315)));
    return square < 0.04f ? near : far;
}

// Calls `body` with n, which is in [1, Most], as a compile-time constant.
template <int Most, class Body> KVFOLD_INLINE void with_constant(int n, Body&& body) {
    if constexpr (Most == 1) body(Constant<1>{});
    else if (n == Most) body(Constant<Most>{});
    else with_constant<Most - 1>(n, body);
}

// Cuts [0, n) into the fewest runs of at most `Most`, as even as can be, and calls body(length, start) for each.
template <int Most, class Body> KVFOLD_INLINE void for_runs(int n, Body&& body) {
    for (int start = 0; start < n;) {
        const int left = n - start;
        const int length = left <= Most ? left : left < 2 * Most ? (left + 1) / 2 : Most;
        with_constant<Most>(length, [&](auto constant) { body(constant, start); });
        start += length;
    }
}

} // namespace
} // namespace kvfold
