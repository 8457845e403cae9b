// Writes the products that four warps make together on sm_90, which PTX calls wgmma.
#pragma once

#include <deque>
#include <set>
#include <string>

#include "codegen/gpu/writer.h"
#include "ir/lowered/loop.h"

namespace kiln {

class GroupProducts {
 public:
  // Each shape of product needs a device function, whose text is added to `functions`.
  GroupProducts(GpuWriter& writer, std::set<std::string>& functions)
      : writer_(writer), functions_(functions) {}

  // Its expressions have been evaluated. `left` and `right` are C for where its matrices start.
  void Start(const GroupProduct& product, const std::string& left, const std::string& right);
  // Only for products that were started in the same turn of a loop.
  void Await(int pending);

 private:
  std::string Descriptor(const LocalMatrix& matrix, const std::string& start);

  GpuWriter& writer_;
  std::set<std::string>& functions_;
  std::deque<std::string> started_;  // the arrays of their sums
};

// What must stand before kernels that use `functions`. Nothing if there are none.
std::string GroupProductPrelude(const std::set<std::string>& functions);

}  // namespace kiln
