// Which paths this processor can run. Asked of the portable module, which any processor can load.
#pragma once

#include <string>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace PATH_NAMESPACE {

#if defined(__x86_64__)

// Not every compiler's __builtin_cpu_supports knows these two.
inline bool has_f16c() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx >> 29 & 1;
}

inline bool has_avx_vnni() {
  unsigned eax, ebx, ecx, edx;
  const bool has_subleaf_1 = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && eax >= 1;
  return has_subleaf_1 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1;
}

#elif defined(__aarch64__)

inline bool has_dot_product() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &value, &size, nullptr, 0) == 0 && value;
#else
  return false;
#endif
}

#endif

// Best first, whether or not they were built.
inline std::vector<std::string> supported_paths() {
  std::vector<std::string> paths;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c()) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      if (__builtin_cpu_supports("avx512vnni")) {
        if (__builtin_cpu_supports("avx512bf16")) paths.push_back("avx512");
        paths.push_back("avx512vnni");
      }
      paths.push_back("avx512f");
    }
    if (has_avx_vnni()) paths.push_back("avxvnni");
    paths.push_back("avx2");
  }
#elif defined(__aarch64__)
  if (has_dot_product()) paths.push_back("neon");
#endif
  paths.push_back("portable");
  return paths;
}

}  // namespace PATH_NAMESPACE
