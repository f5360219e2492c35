// `Real` is as many neurons as one register holds, in the vector extension that GCC and Clang share.
#define ST_INLINE inline __attribute__((always_inline))
#define ST_UNROLL _Pragma("GCC unroll 16")

using std::ptrdiff_t;
using std::size_t;

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int REGISTERS = 32;
#else
constexpr int REGISTERS = 16;
#endif

typedef float Real __attribute__((vector_size(4 * LANES)));
typedef int32_t Mask __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

ST_INLINE Real splat(float x) { return x - Real{}; }
ST_INLINE Real choose(Mask where, Real yes, Real no) { return where ? yes : no; }
ST_INLINE Mask negate(Mask where) { return ~where; }

// Unlike memcpy, these tell the compiler that only floats change, so it need not read every pointer and size again.
typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(4)));
ST_INLINE void store(float* to, Real x) { *reinterpret_cast<Unaligned*>(to) = x; }
ST_INLINE Real load(const float* from) { return *reinterpret_cast<const Unaligned*>(from); }
typedef int32_t UnalignedIntegers __attribute__((vector_size(4 * LANES), aligned(4)));
ST_INLINE void store(int32_t* to, Mask x) { *reinterpret_cast<UnalignedIntegers*>(to) = x; }
ST_INLINE Mask load(const int32_t* from) { return *reinterpret_cast<const UnalignedIntegers*>(from); }

ST_INLINE Real load(const uint8_t* from) {
#if defined(__AVX512F__)
  return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
#elif defined(__AVX2__)
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
#else
  Real x;
  ST_UNROLL for (int i = 0; i < LANES; ++i) x[i] = from[i];
  return x;
#endif
}

ST_INLINE Real multiply_add(Real a, Real b, Real c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX__) && defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return (Real)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

ST_INLINE float multiply_add(float a, float b, float c) {
#if defined(__FMA__) || defined(__aarch64__)
  return __builtin_fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

ST_INLINE void add_to(float* to, Real x) { store(to, load(to) + x); }

// For arrays without padding: these touch no more than `count` floats.
#if defined(__AVX512F__)
ST_INLINE __mmask16 first_lanes(int count) { return count < LANES ? (1 << count) - 1 : -1; }
ST_INLINE Real load_first(int count, const float* from) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }
ST_INLINE void store_first(int count, float* to, Real x) { _mm512_mask_storeu_ps(to, first_lanes(count), x); }
#else
ST_INLINE Real load_first(int count, const float* from) {
  if (count >= LANES) return load(from);
#if defined(__AVX__)
  return _mm256_maskload_ps(from, (__m256i)(Mask{0, 1, 2, 3, 4, 5, 6, 7} < count));
#else
  Real x{};
  ST_UNROLL for (int i = 0; i < LANES; ++i) x[i] = i < count ? from[i] : 0;
  return x;
#endif
}
ST_INLINE void store_first(int count, float* to, Real x) {
  if (count >= LANES) return store(to, x);
  ST_UNROLL for (int i = 0; i < LANES; ++i)
    if (i < count) to[i] = x[i];
}
#endif

ST_INLINE void copy(float* to, const float* padded_row, int count) {
  if (count < LANES) return store_first(count, to, load(padded_row));
  for (int i = 0; i < count - LANES; i += LANES) store(to + i, load(padded_row + i));
  store(to + count - LANES, load(padded_row + count - LANES));
}

template <int FIRST, size_t... LANE>
ST_INLINE Real interleave(Real a, Real b, std::index_sequence<LANE...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (FIRST + LANE / 2 + LANE % 2 * LANES)...);
#else
  return __builtin_shuffle(a, b, Mask{int32_t(FIRST + LANE / 2 + LANE % 2 * LANES)...});
#endif
}

// Lanes FIRST, FIRST + 1, ... of `a` and `b` in turn.
template <int FIRST>
ST_INLINE Real interleave(Real a, Real b) {
  return interleave<FIRST>(a, b, std::make_index_sequence<LANES>());
}

template <size_t... LANE>
ST_INLINE Real even_lanes(Real a, Real b, std::index_sequence<LANE...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (2 * LANE)...);
#else
  return __builtin_shuffle(a, b, Mask{int32_t(2 * LANE)...});
#endif
}

// Lanes 0, 2, ... of `a`, and then of `b`.
ST_INLINE Real even_lanes(Real a, Real b) { return even_lanes(a, b, std::make_index_sequence<LANES>()); }

// One bit for each lane that is not zero.
ST_INLINE uint64_t nonzero(Real x) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(x, Real{}, _CMP_NEQ_UQ);
#elif defined(__AVX__)
  return _mm256_movemask_ps((Real)(x != Real{}));
#elif defined(__SSE2__)
  return _mm_movemask_ps((Real)(x != Real{}));
#else
  const Mask bits = (x != Real{}) & Mask{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

// One bit for each lane in which a < b.
ST_INLINE uint32_t below(Bits a, Bits b) {
#if defined(__AVX512F__)
  return _mm512_cmplt_epu32_mask((__m512i)a, (__m512i)b);
#else
  return nonzero(choose(a < b, splat(1), Real{}));
#endif
}

// Before a window the gradient decays into denormals, on which arithmetic is many times slower.
class FlushDenormals {
#if defined(__SSE2__)
  const unsigned before_ = _mm_getcsr();

 public:
  FlushDenormals() { _mm_setcsr(before_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(before_); }
#elif defined(__aarch64__)
  uint64_t before_;

 public:
  FlushDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(before_));
    asm volatile("msr fpcr, %0" : : "r"(before_ | 1 << 24));
  }
  ~FlushDenormals() { asm volatile("msr fpcr, %0" : : "r"(before_)); }
#endif
};

namespace op {

#define ST_EACH_LANE(name)                                   \
  ST_INLINE Real name(Real x) {                              \
    for (int i = 0; i < LANES; ++i) x[i] = std::name(x[i]);  \
    return x;                                                \
  }
ST_EACH_LANE(atan) ST_EACH_LANE(ceil) ST_EACH_LANE(cos) ST_EACH_LANE(cosh) ST_EACH_LANE(erf) ST_EACH_LANE(expm1)
ST_EACH_LANE(floor) ST_EACH_LANE(log) ST_EACH_LANE(log1p) ST_EACH_LANE(sin) ST_EACH_LANE(sinh) ST_EACH_LANE(tan)
ST_EACH_LANE(tanh)

ST_INLINE Real pow(Real x, Real y) {
  for (int i = 0; i < LANES; ++i) x[i] = std::pow(x[i], y[i]);
  return x;
}

ST_INLINE Real fmod(Real x, Real y) {
  for (int i = 0; i < LANES; ++i) x[i] = std::fmod(x[i], y[i]);
  return x;
}

ST_INLINE Real abs(Real x) { return (Real)((Bits)x & 0x7fffffffu); }

#if defined(__AVX512F__)
ST_INLINE Real sqrt(Real x) { return _mm512_sqrt_ps(x); }
#elif defined(__AVX__)
ST_INLINE Real sqrt(Real x) { return _mm256_sqrt_ps(x); }
#else
ST_EACH_LANE(sqrt)
#endif

// Coefficients come highest power first.
template <int N>
ST_INLINE Real polynomial(Real x, const float (&coefficients)[N]) {
  Real sum = splat(coefficients[0]);
  ST_UNROLL for (int i = 1; i < N; ++i) sum = multiply_add(sum, x, splat(coefficients[i]));
  return sum;
}

// 2^n exp(r), with Taylor's series for |r| < ln(2) / 2. Surrogates call it for every neuron and step.
ST_INLINE Real exp(Real x) {
  // At -88, n = -127, whose bits are those of 0; at 89 they are those of infinity. NaN passes.
#if defined(__AVX__) && !defined(__AVX512F__)
  x = _mm256_min_ps(splat(89), _mm256_max_ps(splat(-88), x));
#else
  x = choose(splat(-88) > x, splat(-88), choose(splat(89) < x, splat(89), x));
#endif
  const Real rounder = splat(12582912 + 127);  // Adding 1.5 * 2^23 leaves the whole part in the low bits.
  const Real shifted = multiply_add(x, splat(1.44269504f), rounder), n = shifted - rounder;
  const Real r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
  const Real square = r * r;  // Two halves side by side make a shorter chain of dependent operations.
  const Real low = multiply_add(square, polynomial(r, {1.f / 6, 0.5f}), r);
  const Real high = multiply_add(square, splat(1.f / 720), polynomial(r, {1.f / 120, 1.f / 24}));
  // The 1 comes last, as in XLA. BrainPy's integrators take it off again and divide by x, which magnifies the last bit.
  return (multiply_add(square * square, high, low) + 1) * (Real)((Bits)shifted << 23);
}

}  // namespace op
