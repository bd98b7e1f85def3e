// The limits of a machine: reading memory, and multiplying floats and bytes. Build and run with:
//   make benchmarks-build && build/ceilings
#include <immintrin.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <thread>
#include <vector>

const unsigned kThreads = std::thread::hardware_concurrency();

// The best of several tries, with every core doing the same.
template <class Work>
double seconds(const Work& work) {
  double best = 1e9;
  for (int turn = 0; turn < 9; ++turn) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> threads;
    for (unsigned index = 0; index < kThreads; ++index) threads.emplace_back(work, index);
    for (std::thread& thread : threads) thread.join();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

int main() {
  constexpr size_t kBytes = 512 << 20, kStreams = 4, kTurns = 30'000'000, kSums = 12;
  char* memory = static_cast<char*>(mmap(nullptr, kThreads * kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  madvise(memory, kThreads * kBytes, MADV_HUGEPAGE);
  std::memset(memory, 1, kThreads * kBytes);
  const double reading = seconds([&](unsigned thread) {
    const volatile char* own = memory + thread * kBytes;
    for (size_t offset = 0; offset < kBytes / kStreams - 4096; offset += 64)
      for (size_t stream = 0; stream < kStreams; ++stream) own[stream * (kBytes / kStreams + 1088) + offset];
  });
#if defined(__AVX512BF16__)
  using Sum = __m512;
  constexpr int kFlops = 64;
#define MULTIPLY(sum) asm volatile("vdpbf16ps %1, %1, %0" : "+v"(sum) : "v"(Sum{}))
#elif defined(__AVX512F__)
  using Sum = __m512;
  constexpr int kFlops = 32;
#define MULTIPLY(sum) asm volatile("vfmadd231ps %1, %1, %0" : "+v"(sum) : "v"(Sum{}))
#else
  using Sum = __m256;
  constexpr int kFlops = 16;
#define MULTIPLY(sum) asm volatile("vfmadd231ps %1, %1, %0" : "+x"(sum) : "x"(Sum{}))
#endif
  const double multiplying = seconds([&](unsigned) {
    Sum sums[kSums] = {};
    for (size_t turn = 0; turn < kTurns; ++turn) {
#pragma GCC unroll 16
      for (Sum& sum : sums) MULTIPLY(sum);
    }
  });
  const double multiplying_bytes = seconds([&](unsigned) {
    Sum sums[kSums] = {};
    for (size_t turn = 0; turn < kTurns; ++turn) {
#pragma GCC unroll 16
      for (Sum& sum : sums) {
#if defined(__AVX512VNNI__)
        asm volatile("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(Sum{}));
#else
        Sum products;
        asm volatile("vpmaddubsw %2, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(Sum{}));
#endif
      }
    }
  });
  const double instructions = kThreads * kTurns * kSums / 1e9;
  std::printf("%.1f GB/s, %.0f GFLOP/s, %.0f GOP/s with bytes, on %u cores\n", kThreads * kBytes / reading / 1e9,
              instructions * kFlops / multiplying, instructions * 2 * sizeof(Sum) / multiplying_bytes, kThreads);
}
