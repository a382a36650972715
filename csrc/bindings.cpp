// srdw_fast._native. It takes addresses and trusts them: srdw_fast/ops checks every argument first.
#include <pthread.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>
#include <tuple>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "backends.h"
#include "core/cells.h"
#include "core/dequantise.h"
#include "core/digits.h"
#include "core/elements.h"
#include "core/find.h"
#include "core/fingerprint.h"
#include "core/gradient.h"
#include "core/hash_blocks.h"
#include "core/masked_step.h"
#include "core/pictures.h"
#include "core/press.h"
#include "core/prune.h"
#include "core/survey.h"
#include "core/transpose.h"

namespace py = pybind11;
using namespace srdw;

namespace {

// An address from Python, which converts to any pointer.
struct Address {
  uintptr_t value;
  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(value);
  }
};

}  // namespace

template <>
struct py::detail::type_caster<Address> {
  PYBIND11_TYPE_CASTER(Address, const_name("int"));
  bool load(handle source, bool) {
    if (!PyLong_Check(source.ptr())) return false;
    value.value = source.cast<uintptr_t>();
    return true;
  }
};

namespace {

// spans, owners, span count, tile count, device, stream, threads (0 for OpenMP's default)
using Where = std::tuple<Address, Address, int64_t, int64_t, int, Address, int>;
// count, items, capacity
using FoundList = std::tuple<Address, Address, int64_t>;
// positions, values, count
using PatchList = std::tuple<Address, Address, int64_t>;
// origins, layers, steps, and the kept weights' positions, patterns and count
using ShiftTables = std::optional<std::tuple<Address, int64_t, Address, Address, Address, int64_t>>;
// decimal, the digit for 0, the digit for 1
using DigitSettings = std::tuple<int, int, int>;
// slots, lr, lr as a tensor, gradient scale, found infinity, maximize
using Step = std::tuple<Address, double, Address, Address, Address, bool>;
// pixels, count, height, width
using PictureBatch = std::tuple<Address, int64_t, int64_t, int64_t>;

std::string host_backend = host_backends().front();
bool forked = false;  // OpenMP's threads do not survive a fork, and a parallel region would wait for them

int usable_threads(int wanted) {
#ifdef _OPENMP
  if (!forked) return wanted ? wanted : omp_get_max_threads();
#endif
  return 1;
}

template <class Op>
void call(const Where& where, const Op& op) {
  const auto& [spans, owners, span_count, tile_count, device, stream, threads] = where;
  const Launch launch{{spans, owners, span_count, tile_count}, device, stream, usable_threads(threads)};
  const auto run = runner<Op>(device, host_backend);
  const py::gil_scoped_release release;
  run(launch, op);
}

template <class Op, class... Rest>
void call_on_pictures(int threads, const PictureBatch& batch, Rest... rest) {
  const auto& [pixels, count, height, width] = batch;
  const auto run = cpu_runner<Op>(host_backend);
  const py::gil_scoped_release release;
  run({{}, -1, nullptr, usable_threads(threads)}, Op{{pixels, count, height, width}, rest...});
}

template <class Op, class... Arguments>
void call_on_host(int threads, Arguments... arguments) {
  const auto run = cpu_runner<Op>(host_backend);
  const py::gil_scoped_release release;
  run({{}, -1, nullptr, usable_threads(threads)}, Op{arguments...});
}

Found found(const FoundList& list) { return {std::get<0>(list), std::get<1>(list), std::get<2>(list)}; }

template <class Value>
Patches<Value> patches(const PatchList& list) {
  return {std::get<0>(list), std::get<1>(list), std::get<2>(list)};
}

Shift shift(const ShiftTables& tables) {
  if (!tables) return {};
  const auto& [origins, layers, steps, positions, patterns, count] = *tables;
  return {origins, layers, steps, {positions, patterns, count}};
}

Digits digits(const DigitSettings& settings) {
  const auto [decimal, zero, one] = settings;
  double scale = 1;
  for (int i = 0; i < decimal; ++i) scale *= 10;
  return {scale, 1 / scale, double(zero), double(one)};
}

void use_host_backend(const std::string& name) {
  const auto names = host_backends();
  if (std::find(names.begin(), names.end(), name) == names.end())
    throw std::invalid_argument("this build or CPU cannot run the back end " + name);
  host_backend = name;
}

HashBlocks hashing(const std::optional<std::string>& key, const Run* cleared, uint32_t* digests, int64_t longest) {
  HashBlocks op{{}, key ? uint32_t(kKeyed) : 0u, cleared, digests, longest};
  for (int i = 0; i < 8; ++i) op.key[i] = initial_word(i);
  if (key) key->copy(reinterpret_cast<char*>(op.key), sizeof op.key);
  return op;
}

void hash_blocks(const Where& where, const std::optional<std::string>& key, Address cleared, Address digests,
                 int64_t longest) {
  call(where, hashing(key, cleared, digests, longest));
}

void find_faint(const Where& where, const ShiftTables& tables, const FoundList& list) {
  call(where, FindFaint{found(list), shift(tables)});
}

void exchange_low_bits(const Where& where, int64_t parity, Address incoming, Address outgoing, Address runs,
                       const ShiftTables& tables) {
  call(where, ExchangeLowBits{parity, incoming, outgoing, runs, shift(tables)});
}

void press(const Where& where, const ShiftTables& tables, const PatchList& moves, const PatchList& frames, Address runs,
           Address pads, uint64_t copy_id, const std::optional<std::string>& key, int64_t longest) {
  call(where, Press{shift(tables), patches<int8_t>(moves), patches<uint8_t>(frames), runs, pads, copy_id,
                    hashing(key, nullptr, nullptr, longest)});
}

template <class Rule>
void masked_step(const Where& where, const Step& step, const std::vector<int64_t>& gradients, const Rule& rule) {
  const auto& [slots, lr, lr_tensor, grad_scale, found_inf, maximize] = step;
  call(where, MaskedStep<Rule>{{slots, lr, lr_tensor, grad_scale, found_inf, maximize}, rule, gradients.data()});
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the stored formats are little-endian");
  pthread_atfork(nullptr, nullptr, [] { forked = true; });

#ifdef SRDW_CUDA
  module.attr("CUDA_ARCHITECTURES") = SRDW_CUDA;
#else
  module.attr("CUDA_ARCHITECTURES") = py::none();
#endif
  module.attr("BINS") = kBins;
  module.attr("STEPS") = kSteps;
  module.attr("WINDOW") = kWindow;
  module.attr("SLOT_WORDS") = sizeof(Slot) / 8;
  module.attr("SELECTION_WORDS") = sizeof(Selection) / 8;
  module.attr("MOST_BIN_BITS") = kMostBinBits;
  module.attr("REPEAT") = kRepeat;
  module.attr("CELL") = kCell;
  module.attr("FOLD_WINDOW") = kFoldWindow;
  module.def("host_backends", host_backends);
  module.def("host_backend", [] { return host_backend; });
  module.def("use_host_backend", use_host_backend);
  module.def("usable_threads", usable_threads);
  module.def("cuda_problem", cuda_problem, py::arg("device"), py::call_guard<py::gil_scoped_release>());

  module.def("check_digits", [](const Where& where, const DigitSettings& settings, Address bits, int64_t period,
                                const FoundList& refused) {
    call(where, CheckDigits{digits(settings), {bits, period}, found(refused)});
  });
  module.def("embed_digits",
             [](const Where& where, const DigitSettings& settings, Address bits, int64_t period, Address refused) {
               call(where, EmbedDigits{digits(settings), {bits, period}, refused});
             });
  module.def("extract_digits", [](const Where& where, const DigitSettings& settings, Address bits) {
    call(where, ExtractDigits{digits(settings), bits});
  });
  module.def("hash_blocks", hash_blocks);
  module.def("survey", [](const Where& where, Address statistics) { call(where, Survey{statistics}); });
  module.def("read_fingerprint",
             [](const Where& where, Address sums, Address masses) { call(where, ReadFingerprint{sums, masses}); });
  module.def("shift_fingerprint",
             [](const Where& where, Address steps, bool undo) { call(where, ShiftFingerprint{steps, undo}); });
  module.def("bin_gradient", [](const Where& where, Address gradient, Address scale, Address sums) {
    call(where, BinGradient{gradient, scale, sums});
  });
  module.def("find_edges", [](const Where& where, const FoundList& list) { call(where, FindEdges{found(list)}); });
  module.def("find_faint", find_faint);
  module.def("copy_elements", [](const Where& where, Address positions, Address values, int64_t count, bool write) {
    call(where, CopyElements{positions, values, count, write});
  });
  module.def("exchange_low_bits", exchange_low_bits, py::arg(), py::arg(), py::arg(), py::arg(), py::arg(),
             py::arg() = py::none());
  module.def("press", press);
  module.def("prune", [](const Where& where, double amount, double margin, Address selections, int64_t count,
                         int64_t largest, bool turned, Address workspace, Address kept) {
    call(where, Prune{amount, margin, selections, count, largest, turned, workspace, kept});
  });
  module.def("run_energies",
             [](const Where& where, int64_t run, Address energies) { call(where, RunEnergies{run, energies}); });
  module.def("bin_levels",
             call_on_host<BinLevels, Address, int64_t, int64_t, Address, int64_t, Address, Address, Address>);
  module.def("transpose", call_on_host<Transpose, Address, int64_t, int64_t, int64_t, int64_t, Address>);
  module.def("dequantise_blocks", call_on_host<DequantiseBlocks, int, Address, int64_t, Address>);
  module.def("dequantise_groups", call_on_host<DequantiseGroups, Address, int64_t, int64_t, int, Address, int64_t,
                                               int64_t, Address, Address, Address, Address>);
  module.def("cell_variances", call_on_pictures<CellVariances, Address, Address>);
  module.def("sum_repeats", call_on_pictures<SumRepeats, Address, float, Address, int, int>);
  module.def("add_repeats", call_on_pictures<AddRepeats, Address, Address, Address, int>);
  module.def("masked_adam", [](const Where& where, const Step& step, const std::vector<int64_t>& gradients,
                               double beta1, double beta2, double eps, double weight_decay) {
    masked_step(where, step, gradients, Adam{beta1, beta2, eps, weight_decay});
  });
  module.def("masked_sgd", [](const Where& where, const Step& step, const std::vector<int64_t>& gradients,
                              double momentum, double dampening, double weight_decay, bool nesterov) {
    if (momentum != 0) masked_step(where, step, gradients, Sgd<true>{momentum, dampening, weight_decay, nesterov});
    else masked_step(where, step, gradients, Sgd<false>{0, 0, weight_decay, false});
  });
}
