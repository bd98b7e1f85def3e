// Collectives between ranks on one host, through memory that they all map.
#pragma once

#include <climits>
#include <stdexcept>

#if defined(__linux__)
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "step.h"

namespace PATH_NAMESPACE {

// Ranks write to one of two buffers, pass a barrier, and read it. The buffers take turns, so a rank that
// runs ahead cannot overwrite what another is still reading: it would have to pass the next barrier first.
class ShmCommunicator {
 public:
  static constexpr size_t kHeaderBytes = 128;

  ShmCommunicator(char* memory, size_t bytes, int ranks)
      : header_(reinterpret_cast<Header*>(memory)),
        buffers_(memory + kHeaderBytes),
        buffer_bytes_((bytes - kHeaderBytes) / 128 * 64),
        ranks_(ranks) {}

  // The buffer to write before the next barrier.
  char* buffer(size_t bytes) const {
    if (bytes > buffer_bytes_) throw std::length_error("the ranks' shared memory is too small");
    return buffers_ + barriers_ % 2 * buffer_bytes_;
  }

  // It has no deadline, since a rank may be slow. The watchdog ends a group in which none makes progress.
  void barrier() {
    const uint32_t complete = ++barriers_ * ranks_;
    if (++header_->arrivals == complete) {
      if (header_->sleepers.load() > 0) wake();
      return;
    }
    const auto start = std::chrono::steady_clock::now();
    for (;;) {
      const uint32_t seen = header_->arrivals.load();
      if (int32_t(seen - complete) >= 0) return;
      if (std::chrono::steady_clock::now() - start < kSpin) {
        relax();
      } else {
        ++header_->sleepers;
        sleep_while(seen);
        --header_->sleepers;
      }
    }
  }

 private:
  static constexpr std::chrono::microseconds kSpin{300};

  struct Header {
    std::atomic<uint32_t> arrivals;
    alignas(64) std::atomic<uint32_t> sleepers;
  };

#if defined(__linux__)
  void wake() { syscall(SYS_futex, &header_->arrivals, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0); }

  void sleep_while(uint32_t seen) {
    const timespec longest{0, 250'000'000};
    syscall(SYS_futex, &header_->arrivals, FUTEX_WAIT, seen, &longest, nullptr, 0);
  }
#else
  void wake() {}
  void sleep_while(uint32_t) { std::this_thread::sleep_for(kSpin); }
#endif

  Header* header_;
  char* buffers_;
  size_t buffer_bytes_;
  uint32_t ranks_, barriers_ = 0;
};

// Puts every rank's columns side by side. This rank's begin at `first_column`.
struct AllGather {
  ShmCommunicator* communicator;
  Matrix input;
  int first_column;
  Matrix output;

  void run(const Step& step) const {
    const size_t rows = input.rows(step), width = output.width;
    if (rows == 0) return;
    float* shared = reinterpret_cast<float*>(communicator->buffer(rows * width * sizeof(float)));
    step.for_each_row(rows, [&](int row) {
      std::copy_n(input.row(row), input.width, shared + row * width + first_column);
    });
    communicator->barrier();
    step.for_each_row(rows, [&](int row) { std::copy_n(shared + row * width, width, output.row(row)); });
  }
};

}  // namespace PATH_NAMESPACE
