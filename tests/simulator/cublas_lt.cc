// A double of cuBLASLt. It checks descriptors, alignment and workspace as the documentation asks,
// and rounds as coarsely as it is allowed to, so that tests can tell the precisions apart.

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "tests/simulator/control.h"
#include "tests/simulator/device_memory.h"
#include "tests/simulator/driver.h"

namespace kiln::simulator {
namespace {

enum Status : uint8_t { kDone = 0, kInvalid = 7, kFailed = 13, kNotSupported = 15 };
enum Type : uint8_t { kFloat32 = 0, kFloat64 = 1, kFloat16 = 2, kBFloat16 = 14 };
enum ComputeType : uint8_t { kIn32 = 68, kIn64 = 70, kInTf32 = 77 };

constexpr uint32_t kInitialised = 0x4c744c74;
constexpr uint32_t kBiasEpilogue = 4;
constexpr uint32_t kReducesInOutputType = 4;
// Longer sums are split into parts of this length, which needs a workspace.
constexpr int64_t kSplitTerms = 256;
// It has no kernel for this many terms.
constexpr int64_t kUnsupportedTerms = 113;

struct Layout {
  uint32_t mark;
  int type;
  int64_t rows, columns, leading;
  int32_t batch = 1;
  int64_t batch_stride = 0;
};

struct Operation {
  uint32_t mark;
  int compute_type, scale_type;
  std::array<int32_t, 2> transposed = {};
  uint32_t epilogue = 1;
  const char* bias = nullptr;
};

struct Preference {
  uint32_t mark;
  uint64_t workspace = 0;
  uint32_t reductions = 7;
  std::array<uint32_t, 4> alignments = {256, 256, 256, 256};
};

struct Algorithm {
  int64_t rows, columns, terms;
  uint64_t workspace;
  std::array<uint32_t, 4> alignments;
  bool narrow_sums;
};

struct Heuristic {
  alignas(8) std::array<char, 64> algorithm;
  size_t workspace;
  int status;
};

std::atomic<int64_t> live_handles = 0;
std::atomic<int64_t> plans = 0;

int Bytes(int type) { return type == kFloat64 ? 8 : type == kFloat32 ? 4 : 2; }

double Rounded(double value, int digits) {
  int exponent = 0;
  const double fraction = std::frexp(value, &exponent);
  return std::ldexp(std::nearbyint(std::ldexp(fraction, digits)), exponent - digits);
}

template <typename T>
T Get(const char* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

double Read(int type, const char* from) {
  if (type == kFloat64) return Get<double>(from);
  if (type == kFloat32) return Get<float>(from);
  if (type == kFloat16) return Get<_Float16>(from);
  return std::bit_cast<float>(uint32_t{Get<uint16_t>(from)} << 16);
}

void Write(int type, char* to, double value) {
  const auto put = [&](auto bits) { std::memcpy(to, &bits, sizeof(bits)); };
  if (type == kFloat64) put(value);
  if (type == kFloat32) put(static_cast<float>(value));
  if (type == kFloat16) put(static_cast<_Float16>(static_cast<float>(value)));
  if (type == kBFloat16) {
    put(static_cast<uint16_t>(std::bit_cast<uint32_t>(static_cast<float>(Rounded(value, 8))) >>
                              16));
  }
}

template <typename Descriptor>
int Initialise(Descriptor* place, size_t room, size_t needed, const Descriptor& descriptor) {
  if (room < needed) return kInvalid;
  *place = descriptor;
  return kDone;
}

template <typename T>
int Take(T& field, const void* value, size_t bytes) {
  if (bytes != sizeof(T)) return kInvalid;
  std::memcpy(static_cast<void*>(&field), value, bytes);
  return kDone;
}

struct Problem {
  Operation operation;
  std::array<Layout, 3> matrices;  // A, B and D
  bool accumulates = false;

  int64_t rows() const { return matrices[2].rows; }
  int64_t columns() const { return matrices[2].columns; }
  int64_t terms() const { return Extents(0).second; }

  std::pair<int64_t, int64_t> Extents(int m) const {
    const Layout& x = matrices[m];
    return operation.transposed[m] != 0 ? std::pair(x.columns, x.rows)
                                        : std::pair(x.rows, x.columns);
  }

  bool IsValid() const {
    const auto& [a, b, d] = matrices;
    const bool wide = a.type == kFloat64;
    return operation.mark == kInitialised &&
           std::ranges::all_of(matrices,
                               [&](const Layout& x) {
                                 return x.mark == kInitialised && x.rows > 0 && x.columns > 0 &&
                                        x.leading >= x.rows && x.batch == matrices[2].batch &&
                                        x.batch_stride >= 0;
                               }) &&
           Extents(0).first == rows() && Extents(1) == std::pair(terms(), columns()) &&
           a.type == b.type && (d.type == a.type || (Bytes(a.type) == 2 && d.type == kFloat32)) &&
           operation.scale_type == (wide ? kFloat64 : kFloat32) &&
           (operation.compute_type == (wide ? kIn64 : kIn32) ||
            (operation.compute_type == kInTf32 && a.type == kFloat32));
  }
};

using Pointers = std::array<const char*, 3>;

Result Compute(const Problem& problem, const Algorithm& algorithm, Pointers addresses, int device) {
  std::array<char*, 3> data = {};
  for (int m = 0; m < 3; ++m) {
    const Layout& x = problem.matrices[m];
    const int64_t span = ((x.batch - 1) * x.batch_stride) + ((x.columns - 1) * x.leading) + x.rows;
    data[m] = Translate(device, addresses[m], span * Bytes(x.type));
    if (data[m] == nullptr) return Fail(kLaunchFailed, "a matrix is out of bounds");
  }
  const int type = problem.matrices[2].type;
  const char* bias = nullptr;
  if (problem.operation.epilogue == kBiasEpilogue) {
    bias = Translate(device, problem.operation.bias, problem.rows() * Bytes(type));
    if (bias == nullptr) return Fail(kLaunchFailed, "the bias is out of bounds");
  }
  for (int64_t batch = 0; batch < problem.matrices[2].batch; ++batch) {
    const auto at = [&](int m, int64_t row, int64_t column) {
      if (m < 2 && problem.operation.transposed[m] != 0) std::swap(row, column);
      const Layout& x = problem.matrices[m];
      return data[m] + (((batch * x.batch_stride) + (column * x.leading) + row) * Bytes(x.type));
    };
    const auto factor = [&](int m, int64_t row, int64_t column) {
      const double value = Read(problem.matrices[m].type, at(m, row, column));
      return problem.operation.compute_type == kInTf32 ? Rounded(value, 11) : value;
    };
    const int64_t terms = algorithm.terms;
    std::vector<double> a(problem.rows() * terms);
    std::vector<double> b(problem.columns() * terms);
    for (int64_t i = 0; i < std::ssize(a); ++i) a[i] = factor(0, i / terms, i % terms);
    for (int64_t i = 0; i < std::ssize(b); ++i) b[i] = factor(1, i % terms, i / terms);
    for (int64_t place = 0; place < problem.rows() * problem.columns(); ++place) {
      const int64_t row = place % problem.rows();
      const int64_t column = place / problem.rows();
      double sum = bias != nullptr ? Read(type, bias + (row * Bytes(type))) : 0;
      if (problem.accumulates) sum += Read(type, at(2, row, column));
      for (int64_t k = 0; k < terms; k += kSplitTerms) {
        if (algorithm.narrow_sums && k > 0) {
          Write(type, at(2, row, column), sum);
          sum = Read(type, at(2, row, column));
        }
        const double* part = &a[(row * terms) + k];
        sum = std::transform_reduce(part, part + std::min(kSplitTerms, terms - k),
                                    &b[(column * terms) + k], sum);
      }
      Write(type, at(2, row, column), sum);
    }
  }
  return kSuccess;
}

bool IsAligned(const void* address, uint32_t alignment) {
  return reinterpret_cast<uintptr_t>(address) % alignment == 0;
}

// "cublasLt:3x16x8x4:ld=16,4,16" is a batch of 3 products of 16 rows, 8 columns and 4 terms.
std::string Describe(const Problem& problem) {
  const auto& [a, b, d] = problem.matrices;
  const auto text = [](int64_t number) { return std::to_string(number); };
  return "cublasLt:" + text(d.batch) + "x" + text(d.rows) + "x" + text(d.columns) + "x" +
         text(problem.terms()) + ":ld=" + text(a.leading) + "," + text(b.leading) + "," +
         text(d.leading) + (problem.operation.epilogue == kBiasEpilogue ? ":bias" : "");
}

}  // namespace

extern "C" {

int64_t kiln_simulator_product_handles() { return live_handles; }
int64_t kiln_simulator_product_plans() { return plans; }

const char* cublasLtGetStatusName(int status) {
  return status == kInvalid ? "CUBLAS_STATUS_INVALID_VALUE" : "CUBLAS_STATUS_EXECUTION_FAILED";
}

// A handle is its device.
int cublasLtCreate(const Device** handle) {
  const Result result = EnterContext([&](Device& device) {
    if (const Result refused = RefuseInCapture(/*allowed_when_relaxed=*/true)) return refused;
    *handle = &device;
    ++live_handles;
    return kSuccess;
  });
  return result == kSuccess ? kDone : kFailed;
}

int cublasLtDestroy(const Device* /*handle*/) {
  --live_handles;
  return kDone;
}

int cublasLtMatrixLayoutInit_internal(Layout* layout, size_t room, int type, int64_t rows,
                                      int64_t columns, int64_t leading) {
  return Initialise(layout, room, 64, {kInitialised, type, rows, columns, leading});
}

int cublasLtMatmulDescInit_internal(Operation* operation, size_t room, int compute, int scale) {
  return Initialise(operation, room, 256, {kInitialised, compute, scale});
}

int cublasLtMatmulPreferenceInit_internal(Preference* preference, size_t room) {
  return Initialise(preference, room, 64, {kInitialised});
}

int cublasLtMatrixLayoutSetAttribute(Layout* layout, int which, const void* value, size_t bytes) {
  if (which == 5) return Take(layout->batch, value, bytes);
  return which == 6 ? Take(layout->batch_stride, value, bytes) : kInvalid;
}

int cublasLtMatmulDescSetAttribute(Operation* operation, int which, const void* value,
                                   size_t bytes) {
  if (which == 3 || which == 4) return Take(operation->transposed[which - 3], value, bytes);
  if (which == 7) return Take(operation->epilogue, value, bytes);
  return which == 8 ? Take(operation->bias, value, bytes) : kInvalid;
}

int cublasLtMatmulPreferenceSetAttribute(Preference* preference, int which, const void* value,
                                         size_t bytes) {
  if (which == 1) return Take(preference->workspace, value, bytes);
  if (which == 3) return Take(preference->reductions, value, bytes);
  return which >= 5 && which <= 8 ? Take(preference->alignments[which - 5], value, bytes)
                                  : kInvalid;
}

int cublasLtMatmulAlgoGetHeuristic(const Device* handle, const Operation* operation,
                                   const Layout* a, const Layout* b, const Layout* /*c*/,
                                   const Layout* d, const Preference* preference, int wanted,
                                   Heuristic* best, int* count) {
  const Problem problem = {*operation, {*a, *b, *d}};
  if (!problem.IsValid() || preference->mark != kInitialised || wanted < 1) return kInvalid;
  const Result result = EnterContext([&](Device& device) {
    return &device == handle ? RefuseInCapture(/*allowed_when_relaxed=*/true) : kInvalidHandle;
  });
  if (result != kSuccess) return kFailed;
  ++plans;
  *count = problem.terms() == kUnsupportedTerms ? 0 : 1;
  if (*count == 0) return kNotSupported;
  const uint64_t partial_sums = problem.rows() * problem.columns() * sizeof(double);
  const bool splits = problem.terms() > kSplitTerms && partial_sums <= preference->workspace;
  const Algorithm algorithm = {
      problem.rows(),         problem.columns(),
      problem.terms(),        splits ? partial_sums : 0,
      preference->alignments, splits && (preference->reductions & kReducesInOutputType) != 0};
  *best = {.workspace = algorithm.workspace};
  std::memcpy(best->algorithm.data(), &algorithm, sizeof(algorithm));
  return kDone;
}

int cublasLtMatmul(const Device* handle, const Operation* operation, const char* alpha,
                   const char* a, const Layout* of_a, const char* b, const Layout* of_b,
                   const char* beta, const char* c, const Layout* /*of_c*/, const char* d,
                   const Layout* of_d, const Algorithm* chosen, const char* workspace,
                   size_t workspace_bytes, void* stream) {
  const Problem problem = {
      *operation, {*of_a, *of_b, *of_d}, Read(operation->scale_type, beta) == 1};
  const Algorithm algorithm = *chosen;
  const bool fits =
      problem.IsValid() && algorithm.rows == problem.rows() &&
      algorithm.columns == problem.columns() && algorithm.terms == problem.terms() &&
      Read(operation->scale_type, alpha) == 1 &&
      Read(operation->scale_type, beta) == (problem.accumulates ? 1 : 0) && c == d &&
      workspace_bytes >= algorithm.workspace && IsAligned(workspace, 256) &&
      IsAligned(a, algorithm.alignments[0]) && IsAligned(b, algorithm.alignments[1]) &&
      IsAligned(c, algorithm.alignments[2]) && IsAligned(d, algorithm.alignments[3]) &&
      IsAligned(operation->bias, algorithm.alignments[3]);
  if (!fits) return kInvalid;
  const Result result = EnterStream(stream, [&](Device& device, Graph* graph) {
    if (&device != handle) return kInvalidHandle;
    Record(GetDriver().launches, Describe(problem) + " 0 0 " + std::to_string(device.id) + " " +
                                     std::to_string(reinterpret_cast<uintptr_t>(stream)));
    const auto run = [=, id = device.id] {
      if (algorithm.workspace != 0 && Translate(id, workspace, algorithm.workspace) == nullptr) {
        return Fail(kLaunchFailed, "the workspace is not live");
      }
      return Compute(problem, algorithm, {a, b, d}, id);
    };
    if (graph == nullptr) return run();
    graph->work.emplace_back(run);
    return kSuccess;
  });
  return result == kSuccess ? kDone : kFailed;
}

}  // extern "C"

}  // namespace kiln::simulator
