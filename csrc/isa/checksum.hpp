// Verifies the records of a spill file. paging/spill_file.py writes them, and describes their checksum.
#pragma once

#include "isa/simd.hpp"
#include "types.hpp"

namespace kvfold {
namespace {

using Longs = uint64_t __attribute__((vector_size(4 * kLanes)));

// The product of each pair of neighbouring words.
KVFOLD_INLINE Longs pair_products(Words words) {
    const Longs pairs = (Longs)words;
#if defined(KVFOLD_AVX512)
    return (Longs)_mm512_mul_epu32((__m512i)pairs, (__m512i)(pairs >> 32));
#elif defined(KVFOLD_AVX2)
    return (Longs)_mm256_mul_epu32((__m256i)pairs, (__m256i)(pairs >> 32));
#elif defined(KVFOLD_NEON)
    return (Longs)vmull_u32(vmovn_u64((uint64x2_t)pairs), vshrn_n_u64((uint64x2_t)pairs, 32));
#else
    return (pairs & 0xffffffff) * (pairs >> 32);
#endif
}

KVFOLD_INLINE uint32_t hash_record(const uint8_t* record, int words, const uint32_t* key) {
    Longs sums{};
    int w = 0;
    for (; w + kLanes <= words; w += kLanes) sums += pair_products(read<Words>(record + 4 * w) + read<Words>(key + w));
    uint64_t sum = 0;
    KVFOLD_UNROLL
    for (int lane = 0; lane < kLanes / 2; ++lane) sum += sums[lane];
    for (; w < words; w += 2) {
        const uint32_t second = w + 1 < words ? read<uint32_t>(record + 4 * w + 4) : 0;
        sum += uint64_t{read<uint32_t>(record + 4 * w) + key[w]} * (second + key[w + 1]);
    }
    return uint32_t(sum * 0x9E3779B97F4A7C15 >> 32);
}

bool are_intact(const Records& records) {
    const uint8_t* record = records.data;
    uint32_t differences = 0;
    for (int i = 0; i < records.count; ++i, record += records.bytes + kChecksumBytes)
        differences |= (hash_record(record, records.bytes / 4, records.key) + records.stamp + i) ^
                       read<uint32_t>(record + records.bytes);
    return differences == 0;
}

} // namespace
} // namespace kvfold
