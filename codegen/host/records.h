// Describes the operands and steps of a host function in its stub's table.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "codegen/host/table.h"
#include "codegen/host/words.h"
#include "ir/lowered/host.h"
#include "runtime/stub.h"

namespace kiln {

// The extents, then the strides.
Indices DimensionsOf(const Function& function, TensorId id);

// Making a record emits the arithmetic for the words that it names.
class StubRecords {
 public:
  // Values that come from outside, with their symbols bound and the rest still to be checked.
  struct Arrived {
    stub::Incoming incoming;
    std::vector<std::pair<stub::Place, Expr>> expected;
  };

  StubRecords(const HostFunction& function, StubWords& words);

  // These emit nothing, so they may come before the step that receives the values.
  Arrived Parameters();
  Arrived ResultsOf(const Call& call);

  stub::Record ParameterCheck(const Arrived& parameters);
  stub::Record ResultCheck(const Arrived& results);
  stub::Record For(const Require& require, KilnStatus status);
  stub::Record For(const Allocate& allocate);
  stub::Record For(const View& view);
  stub::Record For(const ConstantTensor& constant);
  stub::Record For(const Launch& launch, stub::Record note);
  stub::Record For(const Call& call, const Arrived& results, stub::Record note);
  // It emits nothing. `launch` does the step's work.
  stub::Record NoteOf(std::string_view name, const Launch& launch);
  stub::List<stub::Value> Results();

  // The table. `header` needs only what depends on the target, its parameters and its results.
  const std::string& Finish(stub::Header header);

 private:
  stub::Value TensorValue(TensorId id, std::string_view label);
  stub::Value Outgoing(const Operand& operand, std::string_view label);
  std::vector<stub::Term> FormulaOf(Expr root);
  stub::Layout LayoutOf(TensorId id);
  Arrived Arrive(std::span<const Operand> operands, std::span<const std::string> labels);
  stub::List<stub::Expectation> Expectations(const Arrived& arrived);
  std::string OriginOf(Expr expected) const;
  void NeedScratch(size_t words);

  const Function& interface_;
  StubWords& words_;
  StubTable table_;
  absl::flat_hash_set<TensorId> written_;
  absl::flat_hash_map<TensorId, int32_t> result_places_;
  absl::flat_hash_map<Expr, std::string> origins_;  // where each symbol is bound
  int scratch_words_ = 0;
};

}  // namespace kiln
