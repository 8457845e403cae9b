/* Copies to and from a GPU, and gives compiled collectives their communicators. */
#ifndef KILN_GPU_H_
#define KILN_GPU_H_

#include <stddef.h>

#include "kiln/abi.h"

#ifdef __cplusplus
extern "C" {
#endif

/* These copy in the order of the context's stream, and wait for it. They fail if an earlier kernel
 * has failed a check. With a context for the CPU they are plain copies. */
KilnStatus kiln_gpu_copy_to_device(KilnContext* context, void* to, const void* from, size_t bytes);
KilnStatus kiln_gpu_copy_to_host(KilnContext* context, void* to, const void* from, size_t bytes);

/* From now on, collectives that name `group` on the context's device use `communicator`, an
 * ncclComm_t of NCCL or RCCL. It stays the caller's, and must live until it is detached. */
KilnStatus kiln_gpu_attach_group(KilnContext* context, const char* group, void* communicator);

/* Does nothing if the group has no communicator on the context's device. */
void kiln_gpu_detach_group(KilnContext* context, const char* group);

#ifdef __cplusplus
}
#endif

#endif /* KILN_GPU_H_ */
