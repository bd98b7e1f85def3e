// Threads that claim items one at a time, spin briefly when there are none, then sleep.
//
// The cores are shared with other processes. The caller waits for items and never for threads,
// so a helper that is not running delays nothing that it has not already claimed.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "vector.h"

namespace PATH_NAMESPACE {

INLINE void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// The part of an item from `from` to `to`, out of `whole`.
struct Fraction {
  int from, to, whole;

  // Which of the item's `pieces` fall in this part.
  int begin(int pieces) const { return pieces * from / whole; }
  int end(int pieces) const { return pieces * to / whole; }
};

class ThreadPool {
 public:
  explicit ThreadPool(int threads) : assignments_(threads), tallies_(threads) {
    for (int thread = 1; thread < threads; ++thread) helpers_.emplace_back([this, thread] { help(thread); });
  }

  ~ThreadPool() {
    stopping_ = true;
    start_helpers();
    for (std::thread& helper : helpers_) helper.join();
  }

  int size() const { return assignments_.size(); }

  // How many items have been finished. Any thread may ask, also during a run.
  uint64_t items_done() const {
    uint64_t total = 0;
    for (const Tally& tally : tallies_) total += tally.items.load(std::memory_order_relaxed);
    return total;
  }

  // Of `count` items, the first in this thread's own run.
  int run_start(int count, int thread) const { return int64_t{count} * thread / size(); }

  // The thread whose own run has this item.
  int owner_of(int count, int item) const { return (int64_t{item + 1} * size() - 1) / count; }

  // Calls work(item) for each item below `count`. A thread takes its own run of items in
  // order, which lets it prefetch the next, and then takes from the others' runs.
  template <class Work>
  void run(int count, const Work& work) {
    if (count <= 1 || size() == 1) {
      for (int item = 0; item < count; ++item) {
        work(item);
        tallies_[0].add_item();
      }
      return;
    }
    work_ = &work;
    call_ = [](const void* erased, int item) { (*static_cast<const Work*>(erased))(item); };
    unfinished_.store(count, std::memory_order_relaxed);
    for (int thread = 0; thread < size(); ++thread) {
      const uint64_t first = run_start(count, thread), end = run_start(count, thread + 1);
      assignments_[thread].range.store(end << 32 | first, std::memory_order_release);
    }
    start_helpers();
    take_items(0);
    const auto finished = [this] { return unfinished_.load() == 0; };
    if (!spin_until(finished)) sleep_until(finished);
  }

  // As `run`, for items of equal cost that can be divided: calls work(item, fraction). An item on the
  // boundary between two threads' runs is shared between them, so that neither waits for a whole item.
  template <class Work>
  void run_divisible(int count, const Work& work) {
    const int threads = size();
    if (count % threads == 0) return run(count, [&](int item) { work(item, Fraction{0, 1, 1}); });
    // Measured in 1/threads of an item, each thread's run is `count` long. It touches at most this many.
    const int items_each = count / threads + 2;
    run(items_each * threads, [&](int index) {
      const int first = index / items_each * count, item = first / threads + index % items_each;
      const int from = std::max(first - item * threads, 0), to = std::min(first + count - item * threads, threads);
      if (from < to) work(item, Fraction{from, to, threads});
    });
  }

 private:
  static constexpr std::chrono::microseconds kSpin{150};

  struct alignas(64) Assignment {
    // End and next item in one word: a claim succeeds only on the run that it looked at.
    std::atomic<uint64_t> range{0};
  };

  // Only its own thread writes it, so counting needs no locked instruction and moves no cache line.
  struct alignas(64) Tally {
    std::atomic<uint64_t> items{0};

    void add_item() { items.store(items.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed); }
  };

  template <class Condition>
  static bool spin_until(const Condition& condition) {
    const auto deadline = std::chrono::steady_clock::now() + kSpin;
    do {
      for (int turn = 0; turn < 32; ++turn) {
        if (condition()) return true;
        relax();
      }
    } while (std::chrono::steady_clock::now() < deadline);
    return false;
  }

  template <class Condition>
  void sleep_until(const Condition& condition) {
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, condition);
    --sleepers_;
  }

  void wake() {
    if (sleepers_.load() == 0) return;
    { std::lock_guard lock(mutex_); }
    changed_.notify_all();
  }

  void start_helpers() {
    ++generation_;
    wake();
  }

  void take_items(int thread) {
    int done = 0;
    for (int offset = 0; offset < size(); ++offset) {
      std::atomic<uint64_t>& range = assignments_[(thread + offset) % size()].range;
      uint64_t seen = range.load(std::memory_order_relaxed);
      while (uint32_t(seen) < seen >> 32) {
        if (!range.compare_exchange_weak(seen, seen + 1, std::memory_order_acquire)) continue;
        call_(work_, uint32_t(seen++));
        tallies_[thread].add_item();
        ++done;
      }
    }
    if (done > 0 && unfinished_.fetch_sub(done) == done && thread != 0) wake();
  }

  void help(int thread) {
    uint64_t seen = 0;
    const auto started = [&] { return generation_.load() != seen; };
    for (;;) {
      if (!spin_until(started)) sleep_until(started);
      seen = generation_.load();
      if (stopping_) return;
      take_items(thread);
    }
  }

  std::vector<Assignment> assignments_;
  std::vector<Tally> tallies_;
  const void* work_ = nullptr;
  void (*call_)(const void*, int) = nullptr;
  alignas(64) std::atomic<uint64_t> generation_{0};
  alignas(64) std::atomic<int> unfinished_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::thread> helpers_;
};

}  // namespace PATH_NAMESPACE
