// Compares the portable path's arithmetic with the system's, on inputs that no model is likely to have.
#include <cstdio>
#include <random>

#include "vector.h"

using namespace portable;

int failures = 0;

void expect(const char* name, float ours, float theirs) {
  if (std::bit_cast<uint32_t>(ours) == std::bit_cast<uint32_t>(theirs) || (ours != ours && theirs != theirs)) return;
  if (++failures < 10) std::printf("%s gave %a, not %a\n", name, ours, theirs);
}

#if defined(MAY_LACK_FMA)
void check_fma(float left, float right, float sum) {
  for (int lane = 0; lane < 4; ++lane) {
    Vector lefts{}, rights{}, sums{};
    lefts[lane] = left, rights[lane] = right, sums[lane] = sum;
    expect("fma_in_software", fma_in_software(lefts, rights, sums)[lane], std::fma(left, right, sum));
  }
}

void check_fma() {
  std::mt19937 random(1);
  const auto any_float = [&] { return std::bit_cast<float>(uint32_t(random())); };
  for (int turn = 0; turn < 200000; ++turn) {
    check_fma(any_float(), any_float(), any_float());
    // The product is a hair under half of the sum's last place, which a double rounds to a tie.
    const float sum = turn % 2 ? any_float() : std::bit_cast<float>(uint32_t(random() & 0x807fffff));
    const float last_place = std::nextafter(std::fabs(sum), kInfinity) - std::fabs(sum);
    const float scale = std::fabs(sum) < 1 ? 0x1p60f : 1, sign = random() % 2 ? 1 : -1;
    check_fma(last_place * scale * (1 + 0x1p-23f), sign * (1 - 0x1p-23f) / 2 / scale, sum);
  }
  const float special[] = {0.0f, -0.0f, 1, -1, kInfinity, -kInfinity, NAN, 0x1p-149f, 0x1.fffffep127f};
  for (float left : special)
    for (float right : special)
      for (float sum : special) check_fma(left, right, sum);
}
#else
void check_fma() {}
#endif

int main() {
  check_fma();
  for (int bits = 0; bits < 1 << 16; ++bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float finite = exponent ? std::ldexp(1024.0f + fraction, exponent - 25) : std::ldexp(float(fraction), -24);
    const float size = exponent < 31 ? finite : fraction ? NAN : kInfinity;
    expect("widen_float16", widen_float16(Halves{} + uint16_t(bits))[1], bits >> 15 ? -size : size);
  }
  for (double x = 1; x < 1e7; x *= 1.001) expect("logarithm", logarithm(x), std::log(x));
  return failures != 0;
}
