// Python's view of the kernels: record a model's operations once, then run them each step.
//
// Each instruction set is a module of its own, so that no function compiled for one can be
// linked into another. Python owns all arrays, and keeps them alive as long as the program.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>
#include <variant>

#include "attention.h"
#include "shm_communicator.h"
#include "linear.h"
#include "rows.h"
#include "sampler.h"

namespace PATH_NAMESPACE {

namespace nb = nanobind;

using Floats = nb::ndarray<float, nb::c_contig, nb::device::cpu>;
using PackedWords = nb::ndarray<int32_t, nb::ndim<3>, nb::c_contig, nb::device::cpu>;
using CacheWords = nb::ndarray<int32_t, nb::ndim<3>, nb::c_contig, nb::device::cpu>;
using Indices = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

const float* data_or_null(const std::optional<Floats>& array) { return array ? array->data() : nullptr; }

PackedWeight packed(const PackedWords& words, const std::optional<Floats>& scales) {
  return {reinterpret_cast<const uint32_t*>(words.data()), int(words.shape(1)), int(words.shape(0) / kPanelStrips),
          data_or_null(scales)};
}

// Reads an attribute of a Python object. None reads as an empty span. A span lives as long as the object.
template <class Value>
Value read(nb::handle object, nb::handle name) {
  const nb::object value = nb::getattr(object, name);
  if constexpr (std::is_same_v<Value, Int32Span>) {
    if (value.is_none()) return {};
    const Indices array = nb::cast<Indices>(value);
    return {array.data(), array.size()};
  } else if constexpr (std::is_same_v<Value, std::string_view>) {
    if (value.is_none()) return {};
    const nb::bytes bytes = nb::cast<nb::bytes>(value);
    return {bytes.c_str(), bytes.size()};
  } else {
    return nb::cast<Value>(value);
  }
}

// An attribute's name as a Python string that is made only once.
#define NAME(name) ([] { static const nb::handle interned = PyUnicode_InternFromString(#name); return interned; }())

class Program {
 public:
  // `limits` is a BatchLimits of backends/interface.py.
  Program(ThreadPool& pool, nb::handle limits)
      : pool_(pool),
        max_num_tokens_(read<size_t>(limits, NAME(max_num_tokens))),
        max_num_logits_(read<size_t>(limits, NAME(max_num_logits))),
        vocab_size_(read<int>(limits, NAME(vocab_size))),
        max_model_len_(read<int>(limits, NAME(max_model_len))),
        num_blocks_(read<int>(limits, NAME(num_blocks))) {}

  template <class Operation>
  void add(Operation operation) {
    operations_.emplace_back(operation);
  }

  // `batch` is a Batch of batch.py.
  void run(nb::handle batch) {
    Step step{.pool = pool_,
              .input_ids = read<Int32Span>(batch, NAME(input_ids)),
              .chunks = read_chunks(batch),
              .block_tables = read<Int32Span>(batch, NAME(block_tables)),
              .logits_indices = read<Int32Span>(batch, NAME(logits_indices))};
    check(step);
    for (size_t chunk = 0; chunk < step.chunks.size(); ++chunk)
      step.row_chunks.insert(step.row_chunks.end(), step.chunks[chunk].rows, chunk);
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

  // The kernels trust every index, so a wrong one must stop here.
  void check(const Step& step) const {
    const size_t num_tokens = step.input_ids.size();
    require(num_tokens <= max_num_tokens_ && step.logits_indices.size() <= max_num_logits_, "too many rows");
    for (int token : step.input_ids) require(token >= 0 && token < vocab_size_, "token outside the vocabulary");
    for (int block : step.block_tables) require(block >= 0 && block < num_blocks_, "block outside the cache");
    for (int row : step.logits_indices) require(row >= 0 && size_t(row) < num_tokens, "logits index outside the batch");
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
  int vocab_size_, max_model_len_, num_blocks_;
  std::vector<std::variant<Embed, Linear, Attention, SelectLogitsRows, SliceColumns, AllGather>> operations_;
};

SamplerInput read_sampler_input(nb::handle object, int vocab_size) {
  SamplerInput params;
#define READ(Type, name) params.name = read<Type>(object, NAME(name));
  SAMPLER_INPUT_FIELDS(READ)
#undef READ
  const auto check_token = [&](int token) {
    require(token >= 0 && token < vocab_size, "token outside the vocabulary");
  };
  if (params.forced_token >= 0) check_token(params.forced_token);
  for (const auto& [token, bias] : params.logit_bias) check_token(token);
  for (int token : params.history) check_token(token);
  const size_t bits = params.grammar_bitmask.size() * 8;
  require(bits == 0 || bits >= size_t(round_up(vocab_size, 32)), "the bitmask is too short");
  return params;
}

// Takes SamplerInputs, and gives instances of `output_class`.
nb::list sample(ThreadPool& pool, const Matrix& logits, nb::list input_objects, nb::handle output_class) {
  using namespace nb::literals;
  std::vector<SamplerInput> inputs;
  for (nb::handle object : input_objects) inputs.push_back(read_sampler_input(object, logits.width));
  std::vector<SamplerOutput> outputs(inputs.size());
  {
    nb::gil_scoped_release released;
    pool.run(inputs.size(), [&](int index) {
      static thread_local Sampler sampler;
      outputs[index] = sampler.sample(logits.row(inputs[index].row), logits.width, inputs[index]);
    });
  }
  nb::list output_objects;
  for (const SamplerOutput& output : outputs)
    output_objects.append(output_class("token_id"_a = output.token_id, "logprob"_a = output.logprob,
                                       "top_logprobs"_a = output.top_logprobs));
  return output_objects;
}

nb::bytes broadcast(ShmCommunicator& communicator, nb::bytes payload, bool sends) {
  const uint64_t own_size = payload.size();
  char* buffer = communicator.buffer(sizeof own_size + own_size);
  if (sends) {
    std::memcpy(buffer, &own_size, sizeof own_size);
    std::memcpy(buffer + sizeof own_size, payload.c_str(), own_size);
  }
  {
    nb::gil_scoped_release released;
    communicator.barrier();
  }
  return nb::bytes(buffer + sizeof own_size, load<uint64_t>(buffer));
}

// Best first. Asked of the portable module, which any processor can load.
std::vector<std::string> supported_paths() {
  std::vector<std::string> paths;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni")) paths.push_back("avx512");
    paths.push_back("avx512f");
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) paths.push_back("avx2");
#endif
  paths.push_back("portable");
  return paths;
}

void define(nb::module_& module) {
  using namespace nb::literals;
  module.def("supported_paths", supported_paths);
  module.def("sample", sample);
  nb::class_<ThreadPool>(module, "ThreadPool").def(nb::init<int>()).def("items_done", &ThreadPool::items_done);

  nb::class_<ShmCommunicator>(module, "ShmCommunicator")
      .def(
          "__init__",
          [](ShmCommunicator* self, nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig> memory, int ranks) {
            new (self) ShmCommunicator(reinterpret_cast<char*>(memory.data()), memory.size(), ranks);
          },
          nb::keep_alive<1, 2>())
      .def("broadcast", broadcast);

  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu_tanh", Activation::gelu_tanh);

  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", [](Matrix* self, Floats values, int width, bool logits_rows_only) {
        require(values.ndim() == 2 && values.shape(1) >= size_t(round_up(width, kPanelColumns)), "rows are too narrow");
        *self = {values.data(), width, values.shape(1), logits_rows_only};
      });

  nb::class_<Norm>(module, "Norm").def(
      "__init__",
      [](Norm* self, Floats weight, std::optional<Floats> bias, float eps, bool is_layer_norm) {
        *self = {weight.data(), data_or_null(bias), eps, is_layer_norm};
      },
      "weight"_a, "bias"_a.none(), "eps"_a, "is_layer_norm"_a);

  nb::class_<Program>(module, "Program")
      .def(nb::init<ThreadPool&, nb::handle>(), nb::keep_alive<1, 2>())
      .def("run", &Program::run)
      .def(
          "embed",
          [](Program& self, PackedWords table, std::optional<Floats> scales, int first, int count, bool by_position,
             std::optional<Matrix> residual, Matrix output) {
            self.add(Embed{packed(table, scales), first, count, by_position, residual.value_or(Matrix{}), output});
          },
          "table"_a, "scales"_a.none(), "first"_a, "count"_a, "by_position"_a, "residual"_a.none(), "output"_a)
      .def(
          "slice_columns",
          [](Program& self, Matrix input, int first, std::optional<Matrix> residual, Matrix output) {
            self.add(SliceColumns{input, first, residual.value_or(Matrix{}), output});
          },
          "input"_a, "first"_a, "residual"_a.none(), "output"_a)
      .def(
          "all_gather",
          [](Program& self, ShmCommunicator& communicator, Matrix input, int first_column, Matrix output) {
            self.add(AllGather{&communicator, input, first_column, output});
          },
          nb::keep_alive<1, 2>())
      .def("select_logits_rows",
           [](Program& self, Matrix input, Matrix output) { self.add(SelectLogitsRows{input, output}); })
      .def(
          "linear",
          [](Program& self, Matrix input, std::optional<Norm> norm, PackedWords weight, std::optional<Floats> scales,
             std::optional<Floats> bias, Activation activation, bool gated, std::optional<Matrix> residual,
             Matrix output) {
            const int inputs_per_line = scales ? 4 : 2;
            require(int(weight.shape(1)) == divide_up(input.width, inputs_per_line),
                    "the weight does not fit its input");
            self.add(Linear{input, norm.value_or(Norm{}), packed(weight, scales), data_or_null(bias), activation, gated,
                            residual.value_or(Matrix{}), output});
          },
          "input"_a, "norm"_a.none(), "weight"_a, "scales"_a.none(), "bias"_a.none(), "activation"_a, "gated"_a,
          "residual"_a.none(), "output"_a)
      .def(
          "attention",
          [](Program& self, Matrix input, int num_heads, int num_kv_heads, int head_dim, int sliding_window,
             float scale, std::optional<Norm> q_norm, std::optional<Norm> k_norm, std::optional<Floats> rotary_table,
             CacheWords kv_cache, int layer_index, Matrix output) {
            const KvCache cache{.words = reinterpret_cast<uint32_t*>(kv_cache.data()) + layer_index * kv_cache.shape(2),
                                .slab_words = kv_cache.shape(1) * kv_cache.shape(2),
                                .padded_head_dim = round_up(head_dim, kStripColumns)};
            self.add(Attention{.input = input,
                               .num_heads = num_heads,
                               .num_kv_heads = num_kv_heads,
                               .head_dim = head_dim,
                               .sliding_window = sliding_window,
                               .scale = scale,
                               .q_norm = q_norm.value_or(Norm{}),
                               .k_norm = k_norm.value_or(Norm{}),
                               .rotary_table = data_or_null(rotary_table),
                               .rotary_dim = rotary_table ? int(rotary_table->shape(1)) : 0,
                               .cache = cache,
                               .output = output});
          },
          "input"_a, "num_heads"_a, "num_kv_heads"_a, "head_dim"_a, "sliding_window"_a, "scale"_a, "q_norm"_a.none(),
          "k_norm"_a.none(), "rotary_table"_a.none(), "kv_cache"_a, "layer_index"_a, "output"_a);
}

}  // namespace PATH_NAMESPACE

#define DEFINE_MODULE(name) NB_MODULE(name, module) { PATH_NAMESPACE::define(module); }
DEFINE_MODULE(PATH_MODULE)
