// Matches kernels to the tiled template on a GPU, and chooses their tiles.
#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "ir/expr/build.h"
#include "ir/expr/dtype.h"
#include "ir/expr/expr.h"
#include "ir/expr/op.h"
#include "ir/lowered/target.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/few_rows.h"
#include "passes/graph/expand_attention.h"
#include "passes/kernel/kernel.h"
#include "passes/kernel/problem.h"
#include "passes/templates/support/template.h"
#include "passes/templates/tiled/form.h"
#include "passes/templates/tiled/gpu.h"
#include "passes/templates/tiled/gpu_operands.h"
#include "passes/templates/tiled/gpu_panel.h"
#include "passes/templates/tiled/gpu_steps.h"

namespace kiln::tiled {
namespace {

// Cutting the keys into parts costs a launch, and memory for the results of each.
constexpr int64_t kLeastSplitKeys = 2048;
constexpr int64_t kLeastPartKeys = 512;
constexpr int64_t kMostKeyParts = 16;
// A smaller product is over too soon to repay a longer compile.
constexpr double kLeastGpuProduct = 1 << 24;
constexpr int64_t kLeastGpuProductSide = 32;
// So many results make enough tiles, however long their sums are.
constexpr double kManyResults = 1 << 17;

constexpr int kMaxTensorDepth = 256;
// Of a thread, for its sums and dots together. The rest of its 255 hold weights and addresses.
constexpr int kSumRegisters = 192;
constexpr int kOtherRegisters = 40;
constexpr int kProcessorRegisters = 1 << 16;
// More blocks would leave a costly score too few registers.
constexpr int64_t kMostResident = 4;

int64_t Quotient(int64_t a, int64_t b) { return (a + b - 1) / b; }

// In bytes, of which the system takes 1 KiB for each block.
int64_t SharedMemoryOfProcessor(const Target& target) {
  if (!CopiesAsynchronously(target)) return 64 << 10;
  if (target.generation == 80) return 164 << 10;
  return target.generation / 10 == 9 || target.generation / 10 == 10 ? 228 << 10 : 100 << 10;
}

// A binary for sm_80 also runs on chips with less, and so may a plan for several architectures.
int64_t SharedMemoryOfBlock(const Target& target) {
  if (!CopiesAsynchronously(target)) return 48 << 10;
  const bool is_one_chip = target.generation != 80 && target.arch.find(',') == std::string::npos;
  return is_one_chip ? SharedMemoryOfProcessor(target) - 1024 : 99 << 10;
}

Unit TensorUnit(const Target& target) {
  if (!CopiesAsynchronously(target) || target.warp_lanes != Gpu::kWarp) return Unit::kThread;
  return target.arch == "sm_90" ? Unit::kGroup : Unit::kWarp;
}

bool IsWidenedHalf(Expr value) {
  return value->dtype == DType::kFloat32 && Unwidened(value) != value;
}

bool AreLikeHalves(Expr a, Expr b) {
  return IsWidenedHalf(a) && IsWidenedHalf(b) && a[0]->dtype == b[0]->dtype;
}

// Products of 16-bit floats are exact there, but weights must be allowed to round.
Gpu WithUnits(const Form& form, const Target& target) {
  const bool for_dots = std::ranges::all_of(form.dots, [](const DotProduct& dot) {
    const int64_t depth = IntegerOf(dot.depths).value_or(0);
    return AreLikeHalves(dot.query, dot.key) && depth > 0 && depth <= kMaxTensorDepth;
  });
  const bool for_sums = std::ranges::all_of(form.sums, [&](const WeightedSum& sum) {
    return form.attends ? form.accuracy == Accuracy::kCoarse && IsWidenedHalf(sum.value)
                        : AreLikeHalves(sum.weight, sum.value);
  });
  const Unit sums = for_sums ? TensorUnit(target) : Unit::kThread;
  return {.dots = form.dots.empty() ? sums
                  : for_dots        ? TensorUnit(target)
                                    : Unit::kThread,
          .sums = sums};
}

class TileChooser {
 public:
  TileChooser(const Kernel& kernel, const Target& target)
      : form_(FormOf(kernel).value()),
        target_(target),
        words_(ByteSize(form_.dtype()) / 4),
        sums_(static_cast<int>(form_.sums.size())),
        // The variant for any strides seldom runs, and its loads are slow whatever its tiles are.
        is_fallback_(std::ranges::any_of(kernel.buffers, [](const Buffer& buffer) {
          return buffer.space == Space::kParameter && buffer.alignment < 16;
        })) {}

  Gpu Choose() const {
    const Gpu units = WithUnits(form_, target_);
    using enum Gpu::Sharing;
    if (units.dots != Unit::kThread || units.sums != Unit::kThread) {
      for (const Gpu::Sharing sharing : {kScoreLoads, kQueries}) {
        if (const std::optional<Gpu> tile = FirstThatFits(TensorTiles(units), sharing))
          return *tile;
      }
    }
    for (const Gpu::Sharing sharing : {kScoreLoads, kQueries, kKeys}) {
      if (const std::optional<Gpu> tile = FirstThatFits(PlainTiles(), sharing)) return *tile;
    }
    return {.warps = 2, .keys = 8, .channels = 8, .sharing = kNothing};
  }

 private:
  // Equal parts of the channels, each at most `most` wide.
  int ChannelsUpTo(int most, int multiple) const {
    const int64_t channels = std::max<int64_t>(Likely(form_.channels), 1);
    const int64_t parts = Quotient(channels, std::max(most / multiple, 1) * multiple);
    return static_cast<int>(Quotient(channels, parts * multiple) * multiple);
  }

  // The best come first. `resident` says how many blocks must fit a processor for a tile to be
  // worth taking.
  std::vector<Gpu> TensorTiles(const Gpu& units) const {
    std::vector<Gpu> tiles;
    const int multiple = units.sums == Unit::kThread ? 8 : kTensorTerms;
    const bool in_groups = units.dots == Unit::kGroup || units.sums == Unit::kGroup;
    const auto add = [&](int warps, int bands, int keys, int channels, int stages, int resident) {
      tiles.push_back({units.dots, units.sums, warps, bands, keys,
                       ChannelsUpTo(channels / sums_, multiple), stages, resident});
    };
    // A group reads its columns once for 64 rows anyway. So it has one band, and leaves room for
    // other blocks, which multiply while it weighs.
    if (!form_.attends) {
      add(in_groups ? 8 : 4, in_groups ? 1 : 2, 64, 128, in_groups ? 3 : 2, 2);
      add(4, 1, 64, 128, 3, 1);
      add(4, 1, 32, 64, 3, 1);
      return tiles;
    }
    const int channels = units.sums == Unit::kThread ? 64 : 256;
    if (!is_fallback_) {
      if (!in_groups) add(4, 2, 64, channels, 2, 2);
      if (!in_groups) add(4, 2, 32, channels, 2, 2);
      add(4, 1, 64, channels, 2, 2);
      // The steps of a wide head are long enough to keep a processor busy with one block.
      if (Likely(form_.channels) <= 128) add(4, 1, 32, channels, 2, 2);
      add(8, 1, 64, channels, 2, 1);
      add(4, 1, 64, channels, 2, 1);
    }
    add(4, 1, 32, channels, 2, 1);
    if (!in_groups) add(2, 1, 32, channels, 2, 1);
    return tiles;
  }

  std::vector<Gpu> PlainTiles() const {
    const int channels =
        ChannelsUpTo((form_.attends ? 128 : 64) / words_ / std::max(sums_ - 1, 1), 8);
    if (!form_.attends) {
      return {{.bands = 2, .keys = 16, .channels = channels}, {.keys = 16, .channels = channels}};
    }
    // Two bands share what they read, which shared memory is otherwise too slow to deliver.
    return {{.bands = is_fallback_ ? 1 : 2, .keys = 32, .channels = channels},
            {.keys = 32, .channels = channels, .resident = 2},
            {.keys = 16, .channels = channels},
            {.warps = 2, .keys = 8, .channels = channels}};
  }

  int Registers(const Gpu& tile) const {
    const int scores = form_.attends ? std::max(sums_, static_cast<int>(form_.dots.size())) : 0;
    return tile.bands * words_ * ((sums_ * tile.channels) + (scores * tile.keys)) / 2;
  }

  // Each band needs registers for its operands too.
  static int MostRegisters(const Gpu& tile) { return kSumRegisters - (tile.bands > 1 ? 32 : 0); }

  // Large tiles pay only if there are enough of them, and they are mostly full.
  bool IsTooLarge(const Gpu& tile) const {
    const int64_t rows = std::max<int64_t>(Likely(form_.rows), 1);
    const int64_t row_tiles = Quotient(rows, tile.Rows());
    const int64_t blocks = Likely(BlocksOf(form_, tile));
    const int64_t least_padded = Quotient(rows, 64) * 64;
    return tile.Rows() > 64 && (4 * blocks < int64_t{3} * target_.processors ||
                                4 * row_tiles * tile.Rows() > 5 * least_padded);
  }

  std::optional<Gpu> FirstThatFits(const std::vector<Gpu>& tiles, Gpu::Sharing sharing) const {
    for (Gpu tile : tiles) {
      tile.sharing = sharing;
      const int64_t bytes = Operands(form_, tile).SharedBytes(tile) + KeySteps::kBytes;
      const int64_t resident = std::min<int64_t>(
          SharedMemoryOfProcessor(target_) / (bytes + 1024),
          kProcessorRegisters / tile.Threads() / (Registers(tile) + kOtherRegisters));
      if (bytes > SharedMemoryOfBlock(target_) || resident < tile.resident ||
          Registers(tile) > MostRegisters(tile) || IsTooLarge(tile)) {
        continue;
      }
      tile.resident = static_cast<int>(std::min(resident, kMostResident));
      return tile;
    }
    return std::nullopt;
  }

  const Form form_;
  const Target& target_;
  const int words_;  // of a sum
  const int sums_;
  const bool is_fallback_;
};

// The template for attention with a few queries shares out their keys, and wastes no rows.
bool HasFewQueries(const Kernel& kernel, const Form& form) {
  std::vector<Expr> values;
  for (const Output& output : kernel.outputs) values.push_back(output.value);
  // A symbolic length that the keys share is a prompt's, which may be long in a later call.
  if (!IntegerOf(form.rows) && form.rows == form.keys) return false;
  return Likely(form.rows) <= kFewRows && SuitsFewQueries(kernel.kept, kernel.reduced, values);
}

// Its factors must run through memory one way or the other.
bool IsLargeGpuProduct(const Kernel& kernel, const Form& form) {
  const auto is_dense = [&](const WeightedSum& sum) {
    return (RunsAlong(sum.weight, form.key) || RunsAlong(sum.weight, form.row)) &&
           (RunsAlong(sum.value, form.key) || RunsAlong(sum.value, form.channel));
  };
  const double results = LikelyProduct(kernel.kept);
  const auto keys = static_cast<double>(Likely(form.keys));
  // Tiles take three times as long to compile, in vain where a library does the work.
  const bool is_for_library = form.reductions[0].first->accuracy != Accuracy::kExact;
  return !is_for_library && form.sums.size() <= 2 && results * keys >= kLeastGpuProduct &&
         std::min({Likely(form.rows), Likely(form.channels), Likely(form.keys)}) >=
             kLeastGpuProductSide &&
         // A few long sums are better split.
         (results >= keys || results >= kManyResults) && std::ranges::all_of(form.sums, is_dense);
}

}  // namespace

std::optional<LaneLayout> MatchOnGpu(const Kernel& kernel, const KernelFeatures& /*features*/) {
  const std::optional<Form> form = FormOf(kernel);
  if (!form || (form->attends ? HasFewQueries(kernel, *form) : !IsLargeGpuProduct(kernel, *form)))
    return std::nullopt;
  return LaneLayout{.axes = {form->channel}, .whole_extents = {form->keys}};
}

Choices<Gpu> Gpu::Choose(const Problem& problem, Coverage coverage) {
  Gpu tile = TileChooser(problem.kernel, problem.target).Choose();
  Choices<Gpu> choices = Always(problem, tile);
  const Form form = FormOf(problem.kernel).value();
  const Expr blocks = BlocksOf(form, tile);
  const Expr when =
      And(LessEqual(blocks, problem.target.processors), LessEqual(kLeastSplitKeys, form.keys));
  if (!form.attends || coverage != Coverage::kAllSizes || Likely(when) == 0) return choices;
  const int64_t places = int64_t{problem.target.processors} * tile.resident;
  tile.parts = static_cast<int>(std::min({places / std::max<int64_t>(Likely(blocks), 1),
                                          Likely(form.keys) / kLeastPartKeys, kMostKeyParts}));
  if (tile.parts > 1) Prefer(Choice<Gpu>{when, tile}, choices);
  return choices;
}

std::string Gpu::Describe() const {
  constexpr const char* kUnits[] = {"threads", "warps", "groups"};
  constexpr const char* kShared[] = {" shared=nothing", " shared=keys", " shared=operands", ""};
  return absl::StrCat("by_", kUnits[static_cast<int>(sums)],
                      dots == sums ? "" : absl::StrCat(" dots_by_", kUnits[static_cast<int>(dots)]),
                      " rows=", Rows(), " keys=", keys, " channels=", channels,
                      " threads=", Threads(), " stages=", stages,
                      parts > 1 ? absl::StrCat(" parts=", parts) : "",
                      kShared[static_cast<int>(sharing)]);
}

}  // namespace kiln::tiled
