#include "codegen/gpu/group_product.h"

#include <cstddef>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "codegen/gpu/writer.h"
#include "ir/expr/dtype.h"
#include "ir/lowered/loop.h"

namespace kiln {
namespace {

using absl::StrCat;

constexpr int kInstructionTerms = 16;

// backends/rtc/ compiles a source that names wgmma for sm_90a.
constexpr const char* kGroupPrelude = R"cuda(
#ifdef KILN_SIMULATOR
#define kiln_pin(array)
#define kiln_pin_words(array)
#define KILN_GROUP(instruction)
#else
// Keeps what computes or uses these registers on its own side of a fence or a wait.
template <int n> KILN_DEVICE void kiln_pin(float (&array)[n]) {
#pragma unroll
  for (int i = 0; i < n; ++i) asm volatile("" : "+f"(array[i]) :: "memory");
}
template <int n> KILN_DEVICE void kiln_pin_words(u32 (&array)[n]) {
#pragma unroll
  for (int i = 0; i < n; ++i) asm volatile("" : "+r"(array[i]) :: "memory");
}
#define KILN_GROUP(instruction) asm volatile("wgmma." instruction ";" ::: "memory")
#endif
// Sizes count in 16 bytes: of a line, which has 8, 4 or 2, and of a strip.
KILN_DEVICE u64 kiln_matrix(const void* start, u32 line, u32 strip) {
  const u64 swizzle = line == 8 ? 1 : line == 4 ? 2 : 3;
  return (kiln_local(start) >> 4 & 0x3fff | strip << 16) | (u64)(8 * line) << 32 | swizzle << 62;
}
)cuda";

constexpr const char* kGroupFunction =
    R"cuda(KILN_DEVICE void $0(float* d, $1, u64 right, bool adds) {
#ifdef KILN_SIMULATOR
  kiln_multiply_in_group({$2}, d, $3, right, adds);
#else
  asm volatile("{ .reg .pred adds; setp.ne.u32 adds, $4, 0; wgmma.mma_async.sync.aligned.$5"
               " $6; }"
               : $7
               : $8, "l"(right), "r"((u32)adds));
#endif
}
)cuda";

// The name and the text of the function that makes one instruction of `product`.
std::pair<std::string, std::string> GroupFunction(const GroupProduct& product, DType half) {
  const int sums = 4 * static_cast<int>(product.results.size());
  const bool in_registers = !product.rows.empty();
  const char* type = half == DType::kFloat16 ? "f16" : "bf16";
  const int turns_left = !in_registers && product.left.transposed ? 1 : 0;
  const int turns_right = product.right.transposed ? 1 : 0;
  const auto list = [](int count, auto item) {
    return absl::StrJoin(MakeParts(count, item), ", ");
  };
  const auto operands = [&](int first, int count) {
    return list(count, [&](int i) { return StrCat("%", first + i); });
  };
  const int right = sums + (in_registers ? 4 : 1);
  const std::string name = StrCat("kiln_group_", type, "_", 2 * sums, "_",
                                  in_registers ? "r" : StrCat(turns_left), turns_right);
  return {name, absl::Substitute(
                    kGroupFunction, name, in_registers ? "const u32* a" : "u64 left",
                    StrCat(2 * sums, ", ", half == DType::kBFloat16 ? 1 : 0, ", ", turns_left, ", ",
                           turns_right),
                    in_registers ? "a, 0" : "nullptr, left", operands(right + 1, 1),
                    StrCat("m64n", 2 * sums, "k16.f32.", type, ".", type),
                    StrCat("{", operands(0, sums), "}, ",
                           in_registers ? StrCat("{", operands(sums, 4), "}") : operands(sums, 1),
                           ", %", right, ", adds, 1, 1, ",
                           in_registers ? "" : StrCat(turns_left, ", "), turns_right),
                    list(sums, [](int i) { return StrCat("\"+f\"(d[", i, "])"); }),
                    in_registers ? list(4, [](int i) { return StrCat("\"r\"(a[", i, "])"); })
                                 : "\"l\"(left)")};
}

// How far term `k` lies from the start, in 16 bytes.
int DistanceOfTerm(const LocalMatrix& matrix, int k) {
  const int along = (k / matrix.line * matrix.line * matrix.lines) + (k % matrix.line);
  return (matrix.transposed ? k * matrix.line : along) / 8;
}

}  // namespace

std::string GroupProducts::Descriptor(const LocalMatrix& matrix, const std::string& start) {
  const int strip = matrix.transposed ? matrix.lines * matrix.line / 8 : 1;
  return writer_.Declare(
      "u64", {StrCat("kiln_matrix(", start, ", ", matrix.line / 8, ", ", strip, ")")})[0];
}

void GroupProducts::Start(const GroupProduct& product, const std::string& left,
                          const std::string& right) {
  // Both a vector of sums and one of terms have four parts.
  const auto declare = [&](const char* type, const auto& vectors, size_t count) {
    std::string array = writer_.NewName();
    writer_.Line(type, " ", array, "[", 4 * count, "]", vectors.empty() ? ";" : " = {");
    for (size_t v = 0; v < vectors.size(); ++v) {
      const ValueParts parts = MakeParts(4, [&](int p) { return writer_.Part(vectors[v], p); });
      writer_.Line("    ", absl::StrJoin(parts, ", "), v + 1 < count ? "," : "};");
    }
    return array;
  };
  const bool in_registers = !product.rows.empty();
  const std::string rows = in_registers ? declare("u32", product.rows, product.rows.size())
                                        : Descriptor(product.left, left);
  const std::string columns = Descriptor(product.right, right);
  const std::string sums = declare("float", product.sums, product.results.size());
  if (in_registers) writer_.Line("kiln_pin_words(", rows, ");");
  if (!product.sums.empty()) writer_.Line("kiln_pin(", sums, ");");

  auto [name, text] = GroupFunction(product, writer_.kernel().buffers[product.right.buffer].dtype);
  functions_.insert(std::move(text));
  writer_.Line("KILN_GROUP(\"fence.sync.aligned\");");
  for (int k = 0; k < product.terms; k += kInstructionTerms) {
    writer_.Line(name, "(", sums, ", ", rows, " + ",
                 in_registers ? k / 4 : DistanceOfTerm(product.left, k), ", ", columns, " + ",
                 DistanceOfTerm(product.right, k), ", ",
                 k > 0 || !product.sums.empty() ? "true" : "false", ");");
  }
  writer_.Line("KILN_GROUP(\"commit_group.sync.aligned\");");
  started_.push_back(sums);
  for (size_t r = 0; r < product.results.size(); ++r) {
    writer_.values().Define(product.results[r], MakeParts(4, [&](int lane) {
                              return StrCat(sums, "[", (4 * r) + lane, "]");
                            }));
  }
}

void GroupProducts::Await(int pending) {
  writer_.Line("KILN_GROUP(\"wait_group.sync.aligned ", pending, "\");");
  for (; std::ssize(started_) > pending; started_.pop_front())
    writer_.Line("kiln_pin(", started_.front(), ");");
}

std::string GroupProductPrelude(const std::set<std::string>& functions) {
  return functions.empty() ? "" : StrCat(kGroupPrelude, absl::StrJoin(functions, ""));
}

}  // namespace kiln
