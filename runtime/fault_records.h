// The process's fault records, in host memory that every GPU can write.
#pragma once

#include "runtime/device_module.h"
#include "runtime/error.h"
#include "runtime/gpu_driver.h"

namespace kiln::runtime {

// A clear record. A context of the driver must be current.
Error TakeFaultRecord(const GpuDriver& driver, KilnFault** record);

// No kernel may use it any more. A fault in it stays for ConsumeAllFaults.
void ReturnFaultRecord(KilnFault* record);

// That of a record that has failed: "index 7 is out of range for an axis of size 5".
Error DescribeFault(const KilnFault& record);

bool HasFailed(KilnFault& record);

// The error that the record holds, if any, which is then cleared.
Error ConsumeFault(KilnFault& record);

// The first such error of any record. All are cleared.
Error ConsumeAllFaults();

}  // namespace kiln::runtime
