// The public C++ library, through its shared object and its headers alone.
#include <unistd.h>

#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <numeric>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kiln/kiln.h"

namespace {

using kiln::Builder;
using kiln::Value;
using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::HasSubstr;
using Kind = kiln::Error::Kind;

[[maybe_unused]] const int kCacheIsOff = setenv("KILN_CACHE", "0", /*replace=*/1);

const kiln::Spec kMatrix = {{"n", 3}, "float32"};

// Calls a function of the matrix [[0, 1, 2], [3, 4, 5]] and of `scalars`. Returns the elements of
// its float32 result, or of the matrix if it has none.
std::vector<float> CallOnMatrix(const kiln::Function& function,
                                const std::vector<KilnValue>& scalars = {}) {
  std::vector<float> elements = {0, 1, 2, 3, 4, 5};
  std::vector<int64_t> shape = {2, 3};
  std::vector<KilnValue> arguments = {
      {.kind = KILN_VALUE_TENSOR,
       .as = {.tensor = {elements.data(), {KILN_CPU, 0}, 2, {KILN_FLOAT, 32, 1}, shape.data()}}}};
  arguments.insert(arguments.end(), scalars.begin(), scalars.end());
  KilnContext context;
  kiln_context_init(&context, {KILN_CPU, 0});
  std::vector<KilnValue> results;
  if (function(context, arguments, results) != KILN_OK) throw std::runtime_error(kiln_last_error());
  if (results.empty()) return elements;
  const KilnTensor& result = results[0].as.tensor;
  const auto* first = static_cast<const float*>(result.data);
  elements.assign(
      first, first + std::reduce(result.shape, result.shape + result.ndim, 1L, std::multiplies()));
  context.free(&context, results.data());
  return elements;
}

kiln::Program Link(const kiln::Module& module) {
  kiln::Compiler compiler;
  compiler.Add(module);
  return compiler.Link();
}

std::vector<float> Evaluate(const std::function<Value(Builder&, const Value&)>& body) {
  Builder f("f");
  const Value result = body(f, f.Parameter("x", kMatrix));
  return CallOnMatrix(Link(f.Finish({f.AsType(result, "float32")}))["f"]);
}

// Of the matrix `x`, with the Builder `f`.
#define EXPECT_ELEMENTS(expression, ...)                                                        \
  EXPECT_THAT(Evaluate([]([[maybe_unused]] Builder& f, const Value& x) { return expression; }), \
              ElementsAre(__VA_ARGS__))

void ExpectError(Kind kind, const char* text, const std::function<void()>& action) {
  try {
    action();
    ADD_FAILURE() << "nothing was thrown for " << text;
  } catch (const kiln::Error& error) {
    EXPECT_EQ(error.kind(), kind) << error.what();
    EXPECT_THAT(error.what(), HasSubstr(text));
  }
}

TEST(Builder, Arithmetic) {
  EXPECT_ELEMENTS(1 - (-x * 3 + x) / 4.0, 1, 1.5, 2, 2.5, 3, 3.5);
  EXPECT_ELEMENTS(f.Where(f.Apply("less", {x, 2}), 9, x), 9, 9, 2, 3, 4, 5);
  EXPECT_ELEMENTS(f.MatMul(x, f.Permute(x, {1, 0})), 5, 14, 14, 50);
}

TEST(Builder, Reductions) {
  EXPECT_ELEMENTS(f.Reduce("sum", x, {0}), 3, 5, 7);
  EXPECT_ELEMENTS(x - f.Reduce("mean", x, {-1}, /*keepdims=*/true), -1, 0, 1, -1, 0, 1);
  EXPECT_ELEMENTS(f.Reduce("std", x, {0}), 1.5, 1.5, 1.5);
  EXPECT_ELEMENTS(f.Reduce("argmax", x, {0, 1}), 5);
  EXPECT_ELEMENTS(f.Reduce("max", f.Softmax(x, 0) - f.Apply("exp", {f.LogSoftmax(x, 0)}), {0, 1}),
                  FloatNear(0, 1e-6));
}

TEST(Builder, Rearrangements) {
  EXPECT_ELEMENTS(f.Slice(f.Reshape(x, {-1}), 0, 4, std::nullopt, -2), 4, 2, 0);
  EXPECT_ELEMENTS(f.BroadcastTo(f.Slice(x, 1, 1, 2), {"n", 2}), 1, 1, 4, 4);
  EXPECT_ELEMENTS(f.Concat({x, f.Slice(x, 1, 0, 1)}, -1), 0, 1, 2, 0, 3, 4, 5, 3);
  EXPECT_ELEMENTS(f.Take(x, f.Reduce("argmax", x, {1}), -1), 2, 2, 5, 5);
}

TEST(Builder, ScalarsAndAssignment) {
  Builder f("f");
  const Value x = f.Parameter("x", kMatrix);
  const Value scale = f.FloatParameter("scale");
  f.Assign(x, x * scale + f.IntParameter("shift"));
  const kiln::Function function = Link(f.Finish({}))["f"];
  EXPECT_EQ(function.signature(), "f(x: written float32[?, 3], scale: float, shift: int) -> ()");
  EXPECT_THAT(CallOnMatrix(function, {{.kind = KILN_VALUE_FLOAT, .as = {.real = 2}},
                                      {.kind = KILN_VALUE_INT, .as = {.integer = 1}}}),
              ElementsAre(1, 3, 5, 7, 9, 11));
}

TEST(Builder, StoresFloat8AndRefusesItsArithmetic) {
  EXPECT_ELEMENTS(f.AsType(x * 1.1, "float8_e5m2"), 0, 1, 2, 3.5, 4, 6);
  Builder f("f");
  const Value x = f.Parameter("x", {{4}, "float8_e4m3fn"});
  ExpectError(Kind::kType, "float8_e4m3fn", [&] { f.Apply("exp", {x}); });
  ExpectError(Kind::kType, "no common type", [&] { f.Where(x, x, f.AsType(x, "float32")); });
}

TEST(Builder, StaysUsableAfterErrors) {
  Builder f("f");
  const Value x = f.Parameter("x", kMatrix);
  Builder other("other");
  ExpectError(Kind::kType, "float8", [&] { f.Parameter("y", {{"m"}, "float8"}); });
  ExpectError(Kind::kValue, "-4", [&] { f.Parameter("y", {{"m", -4}, "float32"}); });
  ExpectError(Kind::kValue, "binds the size \"m\"", [&] { f.Reshape(x, {"m"}); });
  ExpectError(Kind::kValue, "median", [&] { f.Reduce("median", x, {0}); });
  ExpectError(Kind::kIndex, "axis 2", [&] { f.Softmax(x, 2); });
  ExpectError(Kind::kType, "not a scalar", [&] { f.Softmax(1.0, 0); });
  ExpectError(Kind::kType, "takes 1", [&] { f.Apply("exp", {}); });
  ExpectError(Kind::kType, "only constants", [&] { Value(1) + Value(2); });
  ExpectError(Kind::kValue, "another Builder", [&] { other.Apply("exp", {x}); });
  ExpectError(Kind::kValue, "only into a parameter", [&] { f.Assign(x + 1, 0); });
  EXPECT_THROW(f.Concat({}, 0), kiln::Error);
  EXPECT_THAT(CallOnMatrix(Link(f.Finish({x + x}))["f"]), ElementsAre(0, 2, 4, 6, 8, 10));
}

TEST(Builder, RefusesWhatIsPastALimit) {
  Builder f("f");
  Value x = f.Parameter("x", {{}, "float32"});
  const std::vector<kiln::Size> ones(17, 1);
  ExpectError(Kind::kValue, "limit of 16", [&] { f.Parameter("y", {ones, "float32"}); });
  ExpectError(Kind::kValue, "limit of 16", [&] { f.Reshape(x, ones); });
  ExpectError(Kind::kValue, "2^56", [&] { f.BroadcastTo(x, {1L << 30, 1L << 30}); });
  ExpectError(Kind::kValue, "limit of 1000000 operations", [&] {
    for (int i = 0; i <= 1'000'000; ++i) x = -x;
  });
}

TEST(Program, IsParsedSavedAndLoaded) {
  Builder f("f");
  const kiln::Module module =
      kiln::Module::Parse(f.Finish({-f.Parameter("x", kMatrix)}).ToString());
  EXPECT_THAT(module.functions(), ElementsAre("f"));
  const std::string path = ::testing::TempDir() + "kiln_api_" + std::to_string(getpid());
  Link(module).Save(path);
  const kiln::Program program = kiln::Program::Load(path);
  std::filesystem::remove(path);
  EXPECT_THAT(CallOnMatrix(program["f"]), ElementsAre(0, -1, -2, -3, -4, -5));
  EXPECT_THAT(program.functions(), ElementsAre("f"));
  EXPECT_EQ(program.stats().modules, 1);

  ExpectError(Kind::kUnknownFunction, "\"g\"", [&] { program["g"]; });
  ExpectError(Kind::kFile, "cannot read", [&] { kiln::Program::Load(path); });
  ExpectError(Kind::kFile, "cannot write", [&] { program.ExportObject(path + "/ops.o"); });
  ExpectError(Kind::kValue, "line 1", [] { kiln::Module::Parse("?"); });
  ExpectError(Kind::kValue, "unknown target", [] { const kiln::Compiler compiler("tpu"); });
}

}  // namespace
