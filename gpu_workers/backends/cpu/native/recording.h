// What recorder.py calls to add each operation to a program. A `spec` is one of layers/operations.py.
#pragma once

#include "program.h"

namespace PATH_NAMESPACE {

using MaybeFloats = std::optional<Floats>;
using MaybeMatrix = std::optional<Matrix>;
using MaybeNorm = std::optional<Norm>;

const float* floats_of(nb::handle spec, const char* name) {
  return data_or_null(nb::cast<MaybeFloats>(spec.attr(name)));
}

template <class Value>
Value field_of(nb::handle spec, const char* name) {
  return nb::cast<Value>(spec.attr(name));
}

void require_fit(const PackedWeight& weight, const Matrix& input) {
  // A rank's shard may be empty, and then has no scales either way.
  if (weight.panels == 0) return;
  const bool fits = weight.format ? weight.format->num_inputs == input.width
                                  : weight.lines == divide_up(input.width, weight.scales ? 4 : 2);
  require(fits, "the weight does not fit its input");
}

template <class Enum>
Enum member_named(nb::handle name) {
  return nb::cast<Enum>(nb::getattr(nb::type<Enum>(), name));
}

// `layout` is a GroupedLayout of grouped_packing.py.
GroupedFormat read_format(nb::handle layout) {
  const auto levels_of = [&](const char* name) {
    std::vector<Level> levels;
    for (nb::handle level : layout.attr(name))
      levels.push_back({member_named<NumberType>(level.attr("type")), field_of<int>(level, "group_size"),
                        field_of<size_t>(level, "start")});
    return levels;
  };
  const auto input_order = field_of<std::optional<Indices>>(layout, "input_order");
  return {.code_type = member_named<CodeType>(layout.attr("code_type")),
          .num_inputs = field_of<int>(layout, "num_inputs"),
          .group_size = field_of<int>(layout, "group_size"),
          .scales = levels_of("scales"),
          .offsets = levels_of("offsets"),
          .zero_points = levels_of("zero_points"),
          .centre = field_of<int>(layout, "centre"),
          .zero_point = field_of<int>(layout, "zero_point"),
          .table = field_of<std::array<uint8_t, 16>>(layout, "table"),
          .input_order = input_order ? input_order->data() : nullptr,
          .codes_start = field_of<size_t>(layout, "codes_start"),
          .strip_bytes = field_of<size_t>(layout, "strip_bytes")};
}

void define_grouped_format(nb::module_& module) {
#define MEMBER(name) .value(#name, Enum::name)
  {
    using Enum = CodeType;
    nb::enum_<Enum>(module, "CodeType") MEMBER(int2_by16) MEMBER(int3_by16) MEMBER(int4) MEMBER(int4_by16) MEMBER(int5)
        MEMBER(int6_by16) MEMBER(int8) MEMBER(int8_by16) MEMBER(small_table) MEMBER(small_table_by16) MEMBER(table)
        MEMBER(float8_e4m3) MEMBER(float8_e5m2) MEMBER(float16);
  }
  using Enum = NumberType;
  nb::enum_<Enum>(module, "NumberType") MEMBER(uint4) MEMBER(uint8) MEMBER(int8) MEMBER(float8_e4m3) MEMBER(float16)
      MEMBER(bfloat16) MEMBER(float32);
#undef MEMBER
  nb::class_<GroupedFormat>(module, "GroupedFormat").def("__init__", [](GroupedFormat* self, nb::handle layout) {
    new (self) GroupedFormat(read_format(layout));
  });
}

void define_operands(nb::module_& module) {
  using namespace nb::literals;
  define_grouped_format(module);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("sigmoid", Activation::sigmoid);

  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", [](Matrix* self, Floats values, int width, bool logits_rows_only, int rows_per_token) {
        require(values.ndim() == 2 && values.shape(1) >= size_t(round_up(width, kPanelColumns)), "rows are too narrow");
        *self = {values.data(), width, values.shape(1), logits_rows_only, rows_per_token};
      });

  nb::class_<Norm>(module, "Norm").def(
      "__init__",
      [](Norm* self, Floats weight, MaybeFloats bias, float eps, bool is_layer_norm) {
        *self = {weight.data(), data_or_null(bias), eps, is_layer_norm};
      },
      "weight"_a, "bias"_a.none(), "eps"_a, "is_layer_norm"_a);

  nb::class_<PackedWeight>(module, "PackedWeight").def(
      "__init__",
      [](PackedWeight* self, PackedWords words, MaybeFloats scales, MaybeFloats bias, const GroupedFormat* format) {
        *self = {reinterpret_cast<const uint32_t*>(words.data()), int(words.shape(1)),
                 int(words.shape(0) / kPanelStrips), data_or_null(scales), data_or_null(bias), format};
      },
      "words"_a, "scales"_a.none(), "bias"_a.none(), "format"_a.none());

  nb::enum_<Gating>(module, "Gating")
      .value("none", Gating::none)
      .value("in_panel", Gating::in_panel)
      .value("by_residual", Gating::by_residual);

  nb::class_<Epilogue>(module, "Epilogue")
      .def(nb::init<Activation, Gating, float, float, float>(), "activation"_a, "gating"_a, "scale"_a, "swiglu_alpha"_a,
           "swiglu_limit"_a);

  // The part of each slab, or of each slot, that begins at `offset`.
  nb::class_<KvCache>(module, "KvCache")
      .def("__init__", [](KvCache* self, CacheWords slabs, size_t offset, int head_dim) {
        *self = {reinterpret_cast<uint32_t*>(slabs.data()) + offset, slabs.shape(1), round_up(head_dim, kStripColumns)};
      });
  nb::class_<StateCache>(module, "StateCache").def("__init__", [](StateCache* self, Floats slots, size_t offset) {
    *self = {slots.data() + offset, slots.shape(1)};
  });

  nb::class_<LoraAdapter>(module, "LoraAdapter")
      .def("__init__", [](LoraAdapter* self, CacheWords lines, Floats scales, Indices sites, Indices b_strips) {
        using Site = LoraAdapter::Site;
        *self = {reinterpret_cast<const uint32_t*>(lines.data()), scales.data(),
                 std::span(reinterpret_cast<const Site*>(sites.data()), sites.nbytes() / sizeof(Site)),
                 reinterpret_cast<const LoraAdapter::BStrip*>(b_strips.data())};
      });

  nb::class_<Routing>(module, "Routing").def(nb::init<>());
}

void define_row_operations(nb::class_<Program>& program) {
  using namespace nb::literals;
  program
      .def(
          "embed",
          [](Program& self, PackedWeight table, int first, int count, bool by_position, MaybeMatrix residual,
             Matrix output, int lora_site) {
            self.add(Embed{table, first, count, by_position, residual.value_or(Matrix{}), output, lora_site});
          },
          "table"_a, "first"_a, "count"_a, "by_position"_a, "residual"_a.none(), "output"_a, "lora_site"_a = -1)
      .def(
          "slice_columns",
          [](Program& self, Matrix input, int first, MaybeMatrix residual, Matrix output) {
            self.add(SliceColumns{input, first, residual.value_or(Matrix{}), output});
          },
          "input"_a, "first"_a, "residual"_a.none(), "output"_a)
      .def("place_columns",
           [](Program& self, Matrix input, int first, Matrix output) { self.add(PlaceColumns{input, first, output}); })
      .def(
          "all_gather",
          [](Program& self, ShmCommunicator& communicator, Matrix input, int first_column, Matrix output) {
            self.add(AllGather{&communicator, input, first_column, output});
          },
          nb::keep_alive<1, 2>())
      .def("select_logits_rows",
           [](Program& self, Matrix input, Matrix output) { self.add(SelectLogitsRows{input, output}); })
      .def(
          "norm",
          [](Program& self, Matrix input, Norm norm, int width, MaybeMatrix residual, Matrix output) {
            require(width > 0 && input.width % width == 0, "the norm does not fit its input");
            self.add(NormRows{input, norm, width, residual.value_or(Matrix{}), output});
          },
          "input"_a, "norm"_a, "width"_a, "residual"_a.none(), "output"_a)
      .def(
          "scale",
          [](Program& self, Matrix input, float factor, MaybeMatrix residual, Matrix output) {
            self.add(Scale{input, factor, residual.value_or(Matrix{}), output});
          },
          "input"_a, "factor"_a, "residual"_a.none(), "output"_a)
      .def("softcap",
           [](Program& self, Matrix input, float cap, Matrix output) { self.add(Softcap{input, cap, output}); })
      .def(
          "gate",
          [](Program& self, Matrix input, Matrix gates, Activation activation, MaybeMatrix residual, Matrix output) {
            require(gates.width == 1 || gates.width == input.width, "the gates do not fit their input");
            self.add(Gate{input, gates, activation, residual.value_or(Matrix{}), output});
          },
          "input"_a, "gates"_a, "activation"_a, "residual"_a.none(), "output"_a);
}

void define_matmuls(nb::class_<Program>& program) {
  using namespace nb::literals;
  program
      .def(
          "linear",
          [](Program& self, Matrix input, MaybeNorm norm, PackedWeight weight, Epilogue epilogue, MaybeMatrix residual,
             Matrix output, int lora_site) {
            require_fit(weight, input);
            self.add(Linear{input, norm.value_or(Norm{}), weight, epilogue, residual.value_or(Matrix{}), output,
                            lora_site});
          },
          "input"_a, "norm"_a.none(), "weight"_a, "epilogue"_a, "residual"_a.none(), "output"_a, "lora_site"_a = -1)
      .def("route",
           [](Program& self, Matrix logits, nb::handle spec, Routing& routing) {
             self.add(Route{.logits = logits,
                            .top_k = field_of<int>(spec, "top_k"),
                            .is_sigmoid = field_of<std::string>(spec, "scoring") == "sigmoid",
                            .renormalize = field_of<bool>(spec, "renormalize"),
                            .expert_scales = floats_of(spec, "expert_scales"),
                            .selection_bias = floats_of(spec, "selection_bias"),
                            .num_groups = field_of<int>(spec, "num_groups"),
                            .top_k_groups = field_of<int>(spec, "top_k_groups"),
                            .routing = &routing});
           })
      .def(
          "expert_linear",
          [](Program& self, Matrix input, bool input_is_by_token, MaybeNorm norm, std::vector<PackedWeight> weights,
             Epilogue epilogue, Routing& routing, MaybeMatrix residual, Matrix output) {
            for (const PackedWeight& weight : weights) require_fit(weight, input);
            self.add(ExpertLinear{input, input_is_by_token, norm.value_or(Norm{}), weights, epilogue, &routing,
                                  residual.value_or(Matrix{}), output});
          },
          "input"_a, "input_is_by_token"_a, "norm"_a.none(), "weights"_a, "epilogue"_a, "routing"_a,
          "residual"_a.none(), "output"_a)
      .def(
          "combine_experts",
          [](Program& self, Matrix input, Routing& routing, MaybeMatrix residual, Matrix output) {
            self.add(CombineExperts{input, &routing, residual.value_or(Matrix{}), output});
          },
          "input"_a, "routing"_a, "residual"_a.none(), "output"_a);
}

void define_mixers(nb::class_<Program>& program) {
  using namespace nb::literals;
  program
      .def(
          "attention",
          [](Program& self, Matrix input, nb::handle spec, MaybeNorm q_norm, MaybeNorm k_norm, MaybeNorm v_norm,
             KvCache cache, bool in_window_blocks, Matrix output) {
            const auto rotary_table = field_of<MaybeFloats>(spec, "rotary_table");
            self.add(Attention{.input = input,
                               .num_heads = field_of<int>(spec, "num_heads"),
                               .num_kv_heads = field_of<int>(spec, "num_kv_heads"),
                               .head_dim = field_of<int>(spec, "head_dim"),
                               .sliding_window = field_of<int>(spec, "sliding_window"),
                               .scale = field_of<float>(spec, "scale"),
                               .q_norm = q_norm.value_or(Norm{}),
                               .k_norm = k_norm.value_or(Norm{}),
                               .v_norm = v_norm.value_or(Norm{}),
                               .rotary_table = data_or_null(rotary_table),
                               .rotary_dim = rotary_table ? int(rotary_table->shape(1)) : 0,
                               .sinks = floats_of(spec, "sinks"),
                               .query_scales = floats_of(spec, "query_scales"),
                               .shares_kv = field_of<bool>(spec, "shares_kv"),
                               .cache = cache,
                               .in_window_blocks = in_window_blocks,
                               .output = output});
          },
          "input"_a, "spec"_a, "q_norm"_a.none(), "k_norm"_a.none(), "v_norm"_a.none(), "cache"_a, "in_window_blocks"_a,
          "output"_a)
      .def(
          "causal_conv",
          [](Program& self, Matrix input, Floats weight, MaybeFloats bias, Activation activation, StateCache states,
             Matrix output) {
            require(int(weight.shape(1)) == round_up(input.width, kStateStripColumns), "the taps have another width");
            const int taps = weight.shape(0);
            self.add(CausalConv{input, weight.data(), taps, data_or_null(bias), activation, states, output});
          },
          "input"_a, "weight"_a, "bias"_a.none(), "activation"_a, "states"_a, "output"_a)
      .def("gated_delta_rule",
           [](Program& self, Matrix input, Matrix gates, nb::handle spec, StateCache states, Matrix output) {
             self.add(GatedDeltaRule{.input = input,
                                     .gates = gates,
                                     .num_key_heads = field_of<int>(spec, "num_key_heads"),
                                     .num_value_heads = field_of<int>(spec, "num_value_heads"),
                                     .key_dim = field_of<int>(spec, "key_dim"),
                                     .value_dim = field_of<int>(spec, "value_dim"),
                                     .decay_rates = floats_of(spec, "decay_rates"),
                                     .dt_bias = floats_of(spec, "dt_bias"),
                                     .states = states,
                                     .output = output});
           });
}

void define_program(nb::module_& module) {
  nb::class_<Program> program(module, "Program");
  program.def(nb::init<ThreadPool&, nb::handle>(), nb::keep_alive<1, 2>());
  program.def("run", &Program::run, nb::arg("batch"), nb::arg("adapters") = nb::tuple());
  define_row_operations(program);
  define_matmuls(program);
  define_mixers(program);
}

}  // namespace PATH_NAMESPACE
