#include "pybind/builder/attention.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "ir/expr/status.h"
#include "ops/attention.h"

namespace kiln {
namespace {

using MaybeTensor = std::optional<TensorId>;
using ScoresTuple = std::tuple<TensorId, TensorId, MaybeTensor>;

MaybeTensor CheckedId(const PyBuilder& self, MaybeTensor id) {
  return id ? MaybeTensor(self.Id(*id)) : std::nullopt;
}

Scores ScoresOf(const PyBuilder& self, const ScoresTuple& given) {
  const auto [products, values, mask] = given;
  return {self.Id(products), self.Id(values), CheckedId(self, mask)};
}

SoftmaxStatistic StatisticNamed(std::string_view name) {
  constexpr std::array<std::string_view, 3> kNames = {"log_sum_exp", "max", "log_total"};
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end()) Raise(ValueError("a softmax has no ", std::string(name)));
  return static_cast<SoftmaxStatistic>(found - kNames.begin());
}

}  // namespace

void BindAttention(nb::class_<PyBuilder>& builder) {
  builder
      .def("attention_products",
           [](const PyBuilder& self, TensorId a, TensorId b) {
             return ValueOrRaise(AttentionProducts(*self, self.Id(a), self.Id(b)));
           })
      .def(
          "scaled_scores",
          [](const PyBuilder& self, TensorId query, TensorId key, MaybeTensor mask,
             const PyScalar& scale, bool causal) {
            const Scores scores =
                ValueOrRaise(ScaledScores(*self, self.Id(query), self.Id(key),
                                          {self.Open(scale), CheckedId(self, mask), causal}));
            return ScoresTuple(scores.products, scores.values, scores.mask);
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("attend",
           [](const PyBuilder& self, const ScoresTuple& scores, TensorId value) {
             return ValueOrRaise(AttendTo(*self, ScoresOf(self, scores), self.Id(value)));
           })
      .def("softmax_statistic",
           [](const PyBuilder& self, const ScoresTuple& scores, std::string_view name,
              std::string_view type) {
             return ValueOrRaise(StatisticOf(*self, ScoresOf(self, scores), StatisticNamed(name),
                                             ElementTypeNamed(type)));
           })
      .def(
          "score_gradient",
          // `saved` is (value, result, statistics).
          [](const PyBuilder& self, TensorId scores,
             const std::tuple<TensorId, TensorId, std::vector<TensorId>>& saved, TensorId gradient,
             MaybeTensor of_log_sum_exp) {
            const auto& [value, result, statistics] = saved;
            const Attended attended = {self.Id(value), self.Id(result), self.Ids(statistics),
                                       self.Id(gradient), CheckedId(self, of_log_sum_exp)};
            const SoftmaxSlopes slopes =
                ValueOrRaise(ScoreGradient(*self, self.Id(scores), attended));
            return std::pair(slopes.probabilities, slopes.gradient);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def(
          "sum_over_keys",
          [](const PyBuilder& self, const ScoresTuple& weights, TensorId x, const PyScalar& scale) {
            return ValueOrRaise(
                SumOverKeys(*self, ScoresOf(self, weights), self.Id(x), self.Open(scale)));
          })
      .def("sum_over_queries",
           [](const PyBuilder& self, const ScoresTuple& weights, TensorId x, const PyScalar& scale,
              nb::handle heads) {
             return ValueOrRaise(SumOverQueries(*self, ScoresOf(self, weights), self.Id(x),
                                                self.Open(scale),
                                                self.Sizes(nb::make_tuple(heads))[0]));
           })
      .def("sum_weights",
           [](const PyBuilder& self, const ScoresTuple& weights, const std::vector<int64_t>& axes) {
             return ValueOrRaise(SumWeights(*self, ScoresOf(self, weights), axes));
           });
}

}  // namespace kiln
