// The vector types, and the few operations that differ from one instruction set to another.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX512BW__)
#include <immintrin.h>
constexpr int kLanes = 16;
#define INTRINSIC(name) _mm512_##name
using Packed = __m512i;
using PackedHalves = __m256i;
#elif defined(__AVX2__) && defined(__F16C__)
#include <immintrin.h>
constexpr int kLanes = 8;
#define INTRINSIC(name) _mm256_##name
using Packed = __m256i;
using PackedHalves = __m128i;
#else
constexpr int kLanes = 4;
#endif

// A product keeps this many vectors of sums in registers for each of its rows.
constexpr int kVectors = kLanes == 16 ? 4 : 2;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

template <class Vector>
INLINE Vector load(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

INLINE void store(float* target, Floats vector) { std::memcpy(target, &vector, sizeof vector); }

template <int Distance, class Vector, int... Lane>
INLINE Vector swap_lanes(Vector vector, std::integer_sequence<int, Lane...>) {
  return Vector{vector[Lane ^ Distance]...};
}

// Exchanges each lane with the one whose index differs from it in the bit `Distance`.
template <int Distance, class Vector>
INLINE Vector swap_lanes(Vector vector) {
  return swap_lanes<Distance>(vector, std::make_integer_sequence<int, kLanes>{});
}

// Combines all lanes, and leaves the result in each.
template <int Distance = kLanes / 2, class Combine>
INLINE Ints reduce(Ints vector, Combine combine) {
  if constexpr (Distance == 0) return vector;
  else return reduce<Distance / 2>(combine(vector, swap_lanes<Distance>(vector)), combine);
}

// Floats are stored in these formats. `widen` reads a vector of them, and `narrow` writes one.

INLINE Floats widen(const float* source) { return load<Floats>(source); }

INLINE void narrow(Floats vector, float* target) { store(target, vector); }

struct Bfloat16 {
  uint16_t bits;

  Bfloat16() = default;
  // It truncates, so it is for values that the format holds exactly.
  Bfloat16(float value) : bits(__builtin_bit_cast(uint32_t, value) >> 16) {}
};

INLINE Floats widen(const Bfloat16* source) {
#ifdef INTRINSIC
  return (Floats)((Ints)INTRINSIC(cvtepu16_epi32)(load<PackedHalves>(source)) << 16);
#else
  return (Floats)(__builtin_convertvector(load<Shorts>(source), Ints) << 16);
#endif
}

// A value beyond float16 would become an infinity, and then a NaN in every later token.
INLINE Floats saturate(Floats vector) {
  const Floats most = Floats{} + 65504.f;
  return vector > most ? most : vector < -most ? -most : vector;
}

#ifdef INTRINSIC
struct Float16 {
  uint16_t bits;

  Float16() = default;
  Float16(float value) : bits(_cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT)) {}
};

INLINE Floats widen(const Float16* source) {
  return INTRINSIC(cvtph_ps)(load<PackedHalves>(source));
}

INLINE void narrow(Floats vector, Float16* target) {
  const PackedHalves halves = INTRINSIC(cvtps_ph)(saturate(vector), _MM_FROUND_TO_NEAREST_INT);
  std::memcpy(static_cast<void*>(target), &halves, sizeof halves);
}
#else
#ifdef __aarch64__
using Float16 = __fp16;
#else
using Float16 = _Float16;
#endif

INLINE Floats widen(const Float16* source) {
  Floats vector;
  for (int lane = 0; lane < kLanes; ++lane) vector[lane] = source[lane];
  return vector;
}

INLINE void narrow(Floats vector, Float16* target) {
  for (int lane = 0; lane < kLanes; ++lane) target[lane] = saturate(vector)[lane];
}
#endif

// Adds to each lane the dot product of its four unsigned bytes with its four signed bytes. Without
// VNNI the products are added in pairs that saturate at 16 bits, which the caller must rule out.
INLINE Ints add_dot4(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
#if defined(__AVX512VNNI__) && defined(INTRINSIC)
#define INT8_KERNEL "AVX-512 VNNI"
  return (Ints)_mm512_dpbusd_epi32((Packed)sums, (Packed)unsigned_bytes, (Packed)signed_bytes);
#elif defined(__AVXVNNI__) && defined(INTRINSIC)
#define INT8_KERNEL "AVX-VNNI"
  return (Ints)_mm256_dpbusd_avx_epi32((Packed)sums, (Packed)unsigned_bytes, (Packed)signed_bytes);
#elif defined(INTRINSIC)
#define INT8_KERNEL (kLanes == 16 ? "AVX-512" : "AVX2")
  const Packed pairs = INTRINSIC(maddubs_epi16)((Packed)unsigned_bytes, (Packed)signed_bytes);
  return sums + (Ints)INTRINSIC(madd_epi16)(pairs, INTRINSIC(set1_epi16)(1));
#else
#define INT8_KERNEL ""
  UNROLL for (int shift = 0; shift < 32; shift += 8) {
    sums += (unsigned_bytes >> shift & 0xff) * (signed_bytes << (24 - shift) >> 24);
  }
  return sums;
#endif
}

// Calls `work(first, rows)` on each tile of at most `Most` of `count` rows. `rows` is a constant
// of its type, so that a tile's sums can be registers.
template <int Most, class Work>
INLINE void for_row_tiles(int count, Work work, int first = 0) {
  for (; count - first >= Most; first += Most) work(first, std::integral_constant<int, Most>{});
  if constexpr (Most > 1) for_row_tiles<Most - 1>(count, work, first);
}

// This is the inner loop of every float product: sums[row] += scalar(row, i) * vector(i, column).
template <int Count, class Scalar, class Vector>
INLINE void accumulate(Floats (&sums)[Count][kVectors], int depth, Scalar scalar, Vector vector) {
  for (int i = 0; i < depth; ++i) {
    Floats columns[kVectors];
    UNROLL for (int column = 0; column < kVectors; ++column) columns[column] = vector(i, column);
    UNROLL for (int row = 0; row < Count; ++row) {
      const float factor = scalar(row, i);
      UNROLL for (int column = 0; column < kVectors; ++column) {
        sums[row][column] += factor * columns[column];
      }
    }
  }
}

constexpr int kFloatRows = 6;
