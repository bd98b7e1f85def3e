// A recorded list of operations, which each step replays.
#pragma once

#include <variant>

#include "attention.h"
#include "experts.h"
#include "python.h"
#include "recurrent.h"
#include "shm_communicator.h"

namespace PATH_NAMESPACE {

class Program {
 public:
  // `limits` is a BatchLimits of backends/interface.py.
  Program(ThreadPool& pool, nb::handle limits)
      : pool_(pool),
        max_num_tokens_(read<size_t>(limits, NAME(max_num_tokens))),
        max_num_logits_(read<size_t>(limits, NAME(max_num_logits))),
        vocab_size_(read<int>(limits, NAME(vocab_size))),
        max_model_len_(read<int>(limits, NAME(max_model_len))),
        num_blocks_(read<int>(limits, NAME(num_blocks))),
        num_window_blocks_(read<int>(limits, NAME(num_window_blocks))),
        num_state_slots_(read<int>(limits, NAME(num_state_slots))) {}

  template <class Operation>
  void add(Operation operation) {
    if constexpr (std::is_same_v<Operation, Linear>) {
      if (last_linear_) std::get<Linear>(operations_[*last_linear_]).next_weight = operation.weight;
      last_linear_ = operations_.size();
    }
    if constexpr (requires { operation.lora_site; })
      num_lora_sites_ = std::max<size_t>(num_lora_sites_, operation.lora_site + 1);
    operations_.emplace_back(std::move(operation));
  }

  // `batch` is a Batch of batch.py. `adapters` has one or None for each chunk, or is empty.
  void run(nb::handle batch, const std::vector<const LoraAdapter*>& adapters) {
    Step step{.pool = pool_,
              .input_ids = read<Int32Span>(batch, NAME(input_ids)),
              .chunks = read_chunks(batch),
              .block_tables = read<Int32Span>(batch, NAME(block_tables)),
              .logits_indices = read<Int32Span>(batch, NAME(logits_indices)),
              .window_tables = read<Int32Span>(batch, NAME(window_tables)),
              .state_slots = read<Int32Span>(batch, NAME(state_slots))};
    check(step);
    if (num_state_slots_) step.row_save_slots = read_save_slots(batch, step.input_ids.size());
    for (size_t chunk = 0; chunk < step.chunks.size(); ++chunk)
      step.row_chunks.insert(step.row_chunks.end(), step.chunks[chunk].rows, chunk);
    if (!adapters.empty()) assign_adapters(adapters, step);
    nb::gil_scoped_release released;
    for (const auto& operation : operations_) std::visit([&](const auto& known) { known.run(step); }, operation);
  }

 private:
  static std::vector<Chunk> read_chunks(nb::handle batch) {
    const auto query_start_loc = read<Int32Span>(batch, NAME(query_start_loc));
    const auto first_positions = read<Int32Span>(batch, NAME(first_positions));
    const auto block_table_starts = read<Int32Span>(batch, NAME(block_table_starts));
    const size_t count = first_positions.size();
    require(query_start_loc.size() == count + 1 && block_table_starts.size() == count, "chunk fields differ in length");
    std::vector<Chunk> chunks;
    for (size_t index = 0; index < count; ++index)
      chunks.push_back({.first_row = query_start_loc[index],
                        .rows = query_start_loc[index + 1] - query_start_loc[index],
                        .first_position = first_positions[index],
                        .block_table_start = block_table_starts[index]});
    return chunks;
  }

  std::vector<int32_t> read_save_slots(nb::handle batch, int num_rows) const {
    const auto rows = read<Int32Span>(batch, NAME(state_save_rows));
    const auto slots = read<Int32Span>(batch, NAME(state_save_slots));
    require(rows.size() == slots.size(), "the fields of saved states differ in length");
    require(are_below(rows, num_rows) && are_below(slots, num_state_slots_), "saved state outside the cache");
    std::vector<int32_t> slot_by_row(num_rows, -1);
    for (size_t index = 0; index < rows.size(); ++index) slot_by_row[rows[index]] = slots[index];
    return slot_by_row;
  }

  void assign_adapters(const std::vector<const LoraAdapter*>& adapters, Step& step) const {
    require(adapters.size() == step.chunks.size(), "wrong number of adapters");
    for (const LoraAdapter* adapter : adapters)
      require(!adapter || adapter->sites.size() >= num_lora_sites_, "the adapter is for another program");
    for (int chunk : step.row_chunks) step.row_adapters.push_back(adapters[chunk]);
    for (int row : step.logits_indices) step.logits_adapters.push_back(step.row_adapters[row]);
  }

  static bool are_below(Int32Span indices, int end) {
    return std::ranges::all_of(indices, [&](int index) { return index >= 0 && index < end; });
  }

  // The kernels trust every index, so a wrong one must stop here.
  void check(const Step& step) const {
    const size_t num_tokens = step.input_ids.size();
    require(num_tokens <= max_num_tokens_ && step.logits_indices.size() <= max_num_logits_, "too many rows");
    require(are_below(step.input_ids, vocab_size_), "token outside the vocabulary");
    require(are_below(step.block_tables, num_blocks_), "block outside the cache");
    require(are_below(step.logits_indices, num_tokens), "logits index outside the batch");
    require(step.window_tables.size() == (num_window_blocks_ ? step.block_tables.size() : 0), "wrong window tables");
    require(are_below(step.window_tables, num_window_blocks_), "window block outside the cache");
    require(step.state_slots.size() == (num_state_slots_ ? step.chunks.size() : 0), "wrong number of state slots");
    require(are_below(step.state_slots, num_state_slots_), "state slot outside the cache");
    size_t rows = 0;
    for (const Chunk& chunk : step.chunks) {
      const int end = chunk.first_position + chunk.rows;
      require(size_t(chunk.first_row) == rows && chunk.rows > 0, "chunks must cover the rows in order");
      require(chunk.first_position >= 0 && end <= max_model_len_, "position outside the context");
      const size_t table_end = chunk.block_table_start + divide_up(end, kBlockSize);
      require(chunk.block_table_start >= 0 && table_end <= step.block_tables.size(), "block table too short");
      rows += chunk.rows;
    }
    require(rows == num_tokens, "chunks must cover the rows in order");
  }

  ThreadPool& pool_;
  size_t max_num_tokens_, max_num_logits_;
  int vocab_size_, max_model_len_, num_blocks_, num_window_blocks_, num_state_slots_;
  std::vector<std::variant<Embed, Linear, Attention, SelectLogitsRows, SliceColumns, PlaceColumns, AllGather, NormRows,
                           Scale, Softcap, Gate, Route, ExpertLinear, CombineExperts, CausalConv, GatedDeltaRule>>
      operations_;
  std::optional<size_t> last_linear_;
  size_t num_lora_sites_ = 0;
};

}  // namespace PATH_NAMESPACE
