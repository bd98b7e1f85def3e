// Python's view of the kernels: record a model's operations once, then run them each step.
//
// Each instruction set is a module of its own, so that no function compiled for one can be
// linked into another.
#include "processor.h"
#include "recording.h"
#include "sampler.h"

namespace PATH_NAMESPACE {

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
                                       "top_logprobs"_a = output.top_logprobs, "rank"_a = output.rank));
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

  define_operands(module);
  define_program(module);
}

}  // namespace PATH_NAMESPACE

#define DEFINE_MODULE(name) NB_MODULE(name, module) { PATH_NAMESPACE::define(module); }
DEFINE_MODULE(PATH_MODULE)
