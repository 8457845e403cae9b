// The copies of kiln/gpu.h, for programs that have no other way to reach a GPU's memory.
#include <cstddef>
#include <cstring>
#include <exception>

#include "kiln/abi.h"
#include "kiln/gpu.h"
#include "runtime/gpu/fault_records.h"
#include "runtime/gpu/gpu.h"
#include "runtime/support/error.h"
#include "runtime/support/exceptions.h"

namespace kiln::runtime {
namespace {

KilnStatus CopyWith(decltype(CopyToGpu)* copy, KilnContext* context, void* to, const void* from,
                    size_t bytes) try {
  if (context == nullptr) return KILN_VALUE_ERROR;
  if (bytes == 0) return KILN_OK;
  if (to == nullptr || from == nullptr) {
    return Report(context, {KILN_VALUE_ERROR, "a copy is given a null pointer"});
  }
  if (context->device.type == KILN_CPU) {
    std::memmove(to, from, bytes);
    return KILN_OK;
  }
  const Error error = copy(context->device, context->stream, to, from, bytes);
  // After a trap every call fails, and only the record has the cause.
  const Error fault = ConsumeAllFaults();
  return Report(context, fault ? fault : error);
} catch (const std::exception& exception) {
  return ReportException(context, exception);
}

}  // namespace
}  // namespace kiln::runtime

[[gnu::visibility("default")]] KilnStatus kiln_gpu_copy_to_device(KilnContext* context, void* to,
                                                                  const void* from, size_t bytes) {
  return kiln::runtime::CopyWith(kiln::runtime::CopyToGpu, context, to, from, bytes);
}

[[gnu::visibility("default")]] KilnStatus kiln_gpu_copy_to_host(KilnContext* context, void* to,
                                                                const void* from, size_t bytes) {
  return kiln::runtime::CopyWith(kiln::runtime::CopyFromGpu, context, to, from, bytes);
}
