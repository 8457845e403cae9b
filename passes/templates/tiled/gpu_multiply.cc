#include "passes/templates/tiled/gpu_multiply.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "ir/expr/build.h"
#include "ir/expr/dtype.h"
#include "ir/expr/expr.h"
#include "ir/expr/op.h"
#include "ir/lowered/loop.h"
#include "passes/lower/loop_builder.h"
#include "passes/templates/tiled/gpu.h"
#include "passes/templates/tiled/gpu_operands.h"
#include "passes/templates/tiled/gpu_panel.h"

namespace kiln::tiled {
namespace {

// Of one turn of the plain loop. More would save little, and the code grows with them.
constexpr int kPlainTerms = 4;

const PanelSide& TermsOf(const TileMultiplication& product) {
  return product.right->inner.role == product.terms ? product.right->inner : product.right->outer;
}

Expr JoinedRun(const Fragment& fragment, int first, int count) {
  return Joined({fragment.begin() + first, fragment.begin() + first + count});
}

}  // namespace

ThreadPlace::ThreadPlace(Expr thread, const Gpu& schedule)
    : warps(schedule.warps),
      bands(schedule.bands),
      warp(FloorDiv(thread, Gpu::kWarp)),
      quad(Mod(FloorDiv(thread, 4), 8)),
      in_quad(Mod(thread, 4)),
      square(Mod(FloorDiv(thread, 8), 4)) {}

std::vector<Fragment> TileMultiplier::Start(const TileMultiplication& product) {
  std::vector<Fragment> sums(product.sums.begin(), product.sums.end());
  sums.resize(place_.bands, Fragment(product.columns / 2, builder_.pool().Float(product.dtype, 0)));
  if (product.unit == Unit::kThread) return ByThreads(product, std::move(sums));
  if (product.unit == Unit::kWarp) return ByWarps(product, std::move(sums));
  for (int band = 0; band < place_.bands; ++band) sums[band] = ByGroup(product, band);
  return sums;
}

void TileMultiplier::Await() {
  if (std::exchange(is_busy_, false)) builder_.Add(kiln::Await{Await::What::kProducts, 0});
}

std::vector<std::vector<Expr>> TileMultiplier::ReadTerms(const TileMultiplication& product,
                                                         const SharedPanel& panel, Expr own,
                                                         int count, Expr term, int lanes) {
  std::vector<std::vector<Expr>> terms(count, std::vector<Expr>(lanes));
  const bool along = panel.inner.role == product.terms;
  for (int line = 0; line < (along ? count : lanes); ++line) {
    const Expr vector =
        Cast(product.dtype, along ? panel.Read(builder_, in_batch_, own + line, term, lanes)
                                  : panel.Read(builder_, in_batch_, term + line, own, count));
    for (int lane = 0; lane < (along ? lanes : count); ++lane)
      (along ? terms[line][lane] : terms[lane][line]) = ExtractLane(vector, lane);
  }
  return terms;
}

std::vector<Fragment> TileMultiplier::ByThreads(const TileMultiplication& product,
                                                std::vector<Fragment> sums) {
  const int lanes =
      std::min({kPlainTerms, product.left->ChunkElements(), product.right->ChunkElements()});
  const PanelSide& side = TermsOf(product);
  const Expr count = side.role == Role::kDepth ? side.extent : builder_.pool().Index(side.size);
  const size_t size = sums[0].size();
  LoopBuilder::Values flat;
  for (const Fragment& fragment : sums) flat.insert(flat.end(), fragment.begin(), fragment.end());
  flat = builder_.For(CeilDiv(count, lanes), flat, 1, [&](Expr turn, LoopBuilder::Values next) {
    std::vector<std::vector<Expr>> rows;
    for (int row = 0; row < 2 * place_.bands; ++row) {
      const Expr own = place_.Row(row / 2, row % 2);
      rows.push_back(ReadTerms(product, *product.left, own, 1, turn * lanes, lanes)[0]);
    }
    for (int first = 0; std::cmp_less(first, size); first += 4) {
      const auto columns =
          ReadTerms(product, *product.right, product.first_column + place_.Column(first), 2,
                    turn * lanes, lanes);
      for (size_t own = 0; own < 2 * rows.size(); ++own) {
        Expr& sum = next[(own / 4 * size) + first + (own % 4)];
        for (int k = 0; k < lanes; ++k)
          sum = Apply(Op::kFma, {rows[own / 2][k], columns[own % 2][k], sum}, Accuracy::kRelaxed);
        builder_.Evaluate(sum);
      }
    }
    return next;
  });
  for (size_t e = 0; e < flat.size(); ++e) sums[e / size][e % size] = flat[e];
  return sums;
}

std::array<Expr, 2> TileMultiplier::RowsForWarp(const TileMultiplication& product, int band,
                                                int term) {
  std::array<std::vector<Expr>, 2> rows;
  for (int first = term; first < term + kTensorTerms; first += 16) {
    // In the order in which the instruction wants its registers, so that none has to move.
    const Expr squares =
        product.left == nullptr
            ? Expr()
            : product.left->ReadSquares(builder_, product.terms,
                                        place_.FirstRow(band) + (Mod(place_.square, 2) * 8),
                                        (FloorDiv(place_.square, 2) * 8) + first);
    for (int e = 0; e < 8; ++e) {
      rows[ThreadPlace::HalfOf(e)].push_back(squares ? ExtractLane(squares, e)
                                                     : product.fragments[band][(first / 2) + e]);
    }
  }
  const DType half = product.right->value->dtype;
  return {Cast(half, Joined(rows[0])), Cast(half, Joined(rows[1]))};
}

std::vector<Fragment> TileMultiplier::ByWarps(const TileMultiplication& product,
                                              std::vector<Fragment> sums) {
  const int eights = product.columns / 8;
  std::vector<Expr> vectors;
  for (const Fragment& fragment : sums) {
    for (int n = 0; n < eights; ++n) vectors.push_back(JoinedRun(fragment, 4 * n, 4));
  }
  for (int term = 0; term < TermsOf(product).size; term += kTensorTerms) {
    std::vector<std::array<Expr, 2>> rows(place_.bands);
    for (int band = 0; band < place_.bands; ++band) rows[band] = RowsForWarp(product, band, term);
    for (int n = 0; n < eights; ++n) {
      const Expr column = product.right->ReadSquares(builder_, product.terms,
                                                     product.first_column + (int64_t{8} * n),
                                                     (place_.square * 8) + term);
      for (size_t band = 0; band < sums.size(); ++band) {
        Expr& sum = vectors[(band * eights) + n];
        builder_.Evaluate(sum = TileProduct(sum, rows[band][0], rows[band][1], column, 8));
      }
    }
  }
  for (size_t band = 0; band < sums.size(); ++band) {
    for (int e = 0; e < 4 * eights; ++e)
      sums[band][e] = ExtractLane(vectors[(band * eights) + (e / 4)], e % 4);
  }
  return sums;
}

Fragment TileMultiplier::ByGroup(const TileMultiplication& product, int band) {
  GroupProduct group = {.right = product.right->Matrix(product.terms, product.first_column),
                        .terms = TermsOf(product).size};
  if (product.left != nullptr) {
    const Expr own = place_.FirstRow(band);
    group.left = product.left->Matrix(product.terms, FloorDiv(own, 64) * 64);
  }
  for (int first = 0; product.left == nullptr && first < group.terms / 2; first += 8) {
    group.rows.push_back(
        Cast(product.right->value->dtype, JoinedRun(product.fragments[band], first, 8)));
  }
  Fragment results;
  for (int first = 0; first < product.columns / 2; first += 4) {
    if (!product.sums.empty()) group.sums.push_back(JoinedRun(product.sums[band], first, 4));
    group.results.push_back(builder_.pool().NewVariable(DType::kFloat32, 4));
    for (int lane = 0; lane < 4; ++lane) results.push_back(ExtractLane(group.results.back(), lane));
  }
  builder_.Add(std::move(group));
  is_busy_ = true;
  return results;
}

}  // namespace kiln::tiled
