// Python's view of the kernels: record a model's operations once, then run them each step.
//
// Each instruction set is a module of its own, so that no function compiled for one can be
// linked into another. Python owns all arrays, and keeps them alive as long as the program.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>
#include <variant>

#include "attention.h"
#include "exchange.h"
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
std::span<const int32_t> span_of(const Indices& array) { return {array.data(), array.size()}; }

PackedWeight packed(const PackedWords& words, const std::optional<Floats>& scales) {
  return {reinterpret_cast<const uint32_t*>(words.data()), int(words.shape(1)), int(words.shape(0) / kPanelStrips),
          data_or_null(scales)};
}

struct Limits {
  size_t rows, output_rows;
  int vocabulary, positions, blocks;
};

class Program {
 public:
  Program(ThreadPool& pool, Limits limits) : pool_(pool), limits_(limits) {}

  template <class Operation>
  void add(Operation operation) {
    operations_.emplace_back(operation);
  }

  void run(Indices tokens, Indices chunks, Indices block_tables, Indices output_rows) {
    Step step{pool_, span_of(tokens), {reinterpret_cast<const Chunk*>(chunks.data()), chunks.size() / 4},
              span_of(block_tables), span_of(output_rows), {}};
    check(step);
    for (size_t chunk = 0; chunk < step.chunks.size(); ++chunk)
      step.row_chunks.insert(step.row_chunks.end(), step.chunks[chunk].rows, chunk);
    nb::gil_scoped_release released;
    for (const auto& operation : operations_) std::visit([&](const auto& known) { known.run(step); }, operation);
  }

 private:
  // The kernels trust every index, so a wrong one must stop here.
  void check(const Step& step) const {
    require(step.tokens.size() <= limits_.rows && step.output_rows.size() <= limits_.output_rows, "too many rows");
    for (int token : step.tokens) require(token >= 0 && token < limits_.vocabulary, "token outside the vocabulary");
    for (int block : step.block_tables) require(block >= 0 && block < limits_.blocks, "block outside the cache");
    for (int row : step.output_rows) require(row >= 0 && size_t(row) < step.tokens.size(), "output row outside the batch");
    size_t rows = 0;
    for (const Chunk& chunk : step.chunks) {
      const int end = chunk.first_position + chunk.rows;
      require(size_t(chunk.first_row) == rows && chunk.rows > 0, "chunks must cover the rows in order");
      require(chunk.first_position >= 0 && end <= limits_.positions, "position outside the context");
      require(chunk.first_table_entry >= 0 &&
                  size_t(chunk.first_table_entry + divide_up(end, kBlockTokens)) <= step.block_tables.size(),
              "block table too short");
      rows += chunk.rows;
    }
    require(rows == step.tokens.size(), "chunks must cover the rows in order");
  }

  ThreadPool& pool_;
  Limits limits_;
  std::vector<std::variant<Embed, Linear, Attention, SelectOutputs, Columns, Gather>> operations_;
};

using DrawFields = std::tuple<int, float, int, float, float, double, int, std::vector<std::pair<int, float>>, float,
                              float, float, std::optional<Indices>, int, std::optional<nb::bytes>, int, int, float>;
using PickFields = std::tuple<int, float, std::vector<std::pair<int, float>>>;

std::vector<PickFields> sample(ThreadPool& pool, const Matrix& logits, const std::vector<DrawFields>& fields) {
  std::vector<Draw> draws;
  const auto known = [&](int token) { require(token >= 0 && token < logits.width, "token outside the vocabulary"); };
  for (const auto& [row, temperature, top_k, top_p, min_p, uniform, top_logprobs, biases, repetition, frequency,
                    presence, history, prompt_length, allowed, forced, candidates, typical_p] : fields) {
    draws.push_back({row, temperature, top_k, top_p, min_p, uniform, top_logprobs, biases, repetition, frequency,
                     presence, history ? span_of(*history) : std::span<const int32_t>{}, prompt_length,
                     allowed ? allowed->c_str() : nullptr, forced, candidates, typical_p});
    require(!allowed || allowed->size() * 8 >= size_t(round_up(logits.width, 32)), "the bitmask is too short");
    if (forced >= 0) known(forced);
    for (const auto& bias : biases) known(bias.first);
    for (int token : draws.back().history) known(token);
  }
  std::vector<PickFields> picks(draws.size());
  nb::gil_scoped_release released;
  pool.run(draws.size(), [&](int index) {
    static thread_local Sampler sampler;
    Pick pick = sampler.pick(logits.row(draws[index].row), logits.width, draws[index]);
    picks[index] = {pick.token, pick.logprob, std::move(pick.top)};
  });
  return picks;
}

nb::bytes broadcast(Exchange& exchange, nb::bytes payload, bool sends) {
  const uint64_t own_size = payload.size();
  char* buffer = exchange.buffer(sizeof own_size + own_size);
  if (sends) {
    std::memcpy(buffer, &own_size, sizeof own_size);
    std::memcpy(buffer + sizeof own_size, payload.c_str(), own_size);
  }
  {
    nb::gil_scoped_release released;
    exchange.meet();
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
  nb::class_<ThreadPool>(module, "ThreadPool").def(nb::init<int>());

  nb::class_<Exchange>(module, "Exchange")
      .def(
          "__init__",
          [](Exchange* self, nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig> memory, int ranks, double timeout) {
            new (self) Exchange(reinterpret_cast<char*>(memory.data()), memory.size(), ranks, timeout);
          },
          nb::keep_alive<1, 2>())
      .def("broadcast", broadcast);

  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu_tanh", Activation::gelu_tanh);

  nb::class_<Matrix>(module, "Matrix").def("__init__", [](Matrix* self, Floats values, int width, bool outputs_only) {
    require(values.ndim() == 2 && values.shape(1) >= size_t(round_up(width, kPanelColumns)), "rows are too narrow");
    *self = {values.data(), width, values.shape(1), outputs_only};
  });

  nb::class_<Norm>(module, "Norm").def(
      "__init__",
      [](Norm* self, Floats scale, std::optional<Floats> shift, float epsilon, bool centred) {
        *self = {scale.data(), data_or_null(shift), epsilon, centred};
      },
      "scale"_a, "shift"_a.none(), "epsilon"_a, "centred"_a);

  nb::class_<Program>(module, "Program")
      .def(
          "__init__",
          [](Program* self, ThreadPool& pool, size_t rows, size_t output_rows, int vocabulary, int positions, int blocks) {
            new (self) Program(pool, {rows, output_rows, vocabulary, positions, blocks});
          },
          nb::keep_alive<1, 2>())
      .def("run", &Program::run)
      .def(
          "embed",
          [](Program& self, PackedWords table, std::optional<Floats> scales, int first, int count, bool by_position,
             std::optional<Matrix> residual, Matrix output) {
            self.add(Embed{packed(table, scales), first, count, by_position, residual.value_or(Matrix{}), output});
          },
          "table"_a, "scales"_a.none(), "first"_a, "count"_a, "by_position"_a, "residual"_a.none(), "output"_a)
      .def(
          "columns",
          [](Program& self, Matrix input, int first, std::optional<Matrix> residual, Matrix output) {
            self.add(Columns{input, first, residual.value_or(Matrix{}), output});
          },
          "input"_a, "first"_a, "residual"_a.none(), "output"_a)
      .def(
          "gather",
          [](Program& self, Exchange& exchange, Matrix input, int first_column, Matrix output) {
            self.add(Gather{&exchange, input, first_column, output});
          },
          nb::keep_alive<1, 2>())
      .def("select_outputs", [](Program& self, Matrix input, Matrix output) { self.add(SelectOutputs{input, output}); })
      .def(
          "linear",
          [](Program& self, Matrix input, std::optional<Norm> norm, PackedWords weight, std::optional<Floats> scales,
             std::optional<Floats> bias, Activation activation, bool gated, std::optional<Matrix> residual,
             Matrix output) {
            require(int(weight.shape(1)) == divide_up(input.width, scales ? 4 : 2), "the weight does not fit its input");
            self.add(Linear{input, norm.value_or(Norm{}), packed(weight, scales), data_or_null(bias), activation, gated,
                            residual.value_or(Matrix{}), output});
          },
          "input"_a, "norm"_a.none(), "weight"_a, "scales"_a.none(), "bias"_a.none(), "activation"_a, "gated"_a,
          "residual"_a.none(), "output"_a)
      .def(
          "attention",
          [](Program& self, Matrix input, int query_heads, int kv_heads, int head_size, int window, float scale,
             std::optional<Norm> query_norm, std::optional<Norm> key_norm, std::optional<Floats> rotary,
             CacheWords cache, int layer, Matrix output) {
            self.add(Attention{input, query_heads, kv_heads, head_size, window, scale, query_norm.value_or(Norm{}),
                               key_norm.value_or(Norm{}), data_or_null(rotary), rotary ? int(rotary->shape(1)) : 0,
                               reinterpret_cast<uint32_t*>(cache.data()) + layer * cache.shape(2),
                               cache.shape(1) * cache.shape(2), output});
          },
          "input"_a, "query_heads"_a, "kv_heads"_a, "head_size"_a, "window"_a, "scale"_a, "query_norm"_a.none(),
          "key_norm"_a.none(), "rotary"_a.none(), "cache"_a, "layer"_a, "output"_a);
}

}  // namespace PATH_NAMESPACE

#define DEFINE_MODULE(name) NB_MODULE(name, module) { PATH_NAMESPACE::define(module); }
DEFINE_MODULE(PATH_MODULE)
