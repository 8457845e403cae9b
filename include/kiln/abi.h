/* The C calling convention of every function that Kiln compiles: linked, cached or exported. */
#ifndef KILN_ABI_H_
#define KILN_ABI_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KILN_ABI_VERSION 1

/* What a function returns. Any status but KILN_OK comes with one call of the context's `report`. */
typedef int32_t KilnStatus;
enum {
  KILN_OK = 0,
  KILN_TYPE_ERROR = 1, /* a wrong count, kind or element type */
  KILN_VALUE_ERROR = 2,
  KILN_INDEX_ERROR = 3, /* an index read from a tensor was out of range */
  KILN_MISMATCH = 4,    /* ranks, sizes or strides do not fit; nothing was run or allocated */
  KILN_OUT_OF_MEMORY = 5,
  KILN_DEVICE_ERROR = 6, /* no driver, no device, or a failed driver call */
  KILN_CALLEE_ERROR = 7, /* a function that the host registered failed */
  KILN_RUNTIME_ERROR = 8 /* a check of that kind failed, as for an integer divided by zero */
};

/* KilnDevice, KilnDataType and KilnTensor have the layouts and codes of DLPack's DLDevice,
 * DLDataType and DLTensor. */
enum { KILN_CPU = 1, KILN_CUDA = 2, KILN_ROCM = 10 };
typedef struct KilnDevice {
  int32_t type;
  int32_t id;
} KilnDevice;

enum {
  KILN_INT = 0,
  KILN_UINT = 1,
  KILN_FLOAT = 2,
  KILN_BFLOAT = 4,
  KILN_BOOL = 6,
  KILN_FLOAT8_E4M3FN = 10,
  KILN_FLOAT8_E5M2 = 12
};
typedef struct KilnDataType {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
} KilnDataType;

typedef struct KilnTensor {
  void* data;
  KilnDevice device;
  int32_t ndim;
  KilnDataType dtype;
  int64_t* shape;
  int64_t* strides; /* in elements; null means row-major */
  uint64_t byte_offset;
} KilnTensor;

enum {
  KILN_VALUE_NONE = 0,
  KILN_VALUE_INT = 1,
  KILN_VALUE_FLOAT = 2,
  KILN_VALUE_TENSOR = 3,
  KILN_VALUE_OBJECT = 4 /* only `owner` is set: Kiln hands it from callee to callee */
};

enum {
  KILN_READ_ONLY = 1, /* a function that writes into this argument refuses it */
  KILN_VIEW = 2,      /* `tensor` is another view of the memory of `owner` */
  /* The function may pass this argument to `free`, once, after its last use: never before it could
   * return KILN_MISMATCH. `free` then sees this flag, and callees do not. */
  KILN_DISPOSABLE = 4
};

/* An argument or a result. */
typedef struct KilnValue {
  int32_t kind;
  uint32_t flags;
  void* owner; /* the host's handle, such as a framework's tensor; Kiln never looks inside */
  union {
    int64_t integer;
    double real;
    KilnTensor tensor;
  } as;
} KilnValue;

/* What an allocation is for. */
enum {
  KILN_FOR_SCRATCH = 0, /* only kernels see it, and it is freed before the call returns */
  KILN_FOR_TENSOR = 1   /* a result, or a callee's argument */
};

/* Runs the tasks [begin, end). */
typedef void (*KilnTasks)(const void* closure, int64_t begin, int64_t end);

/* A kernel on a GPU may find an index out of range, or fail another check, after the call has
 * returned. By default it then traps, so that no result can be read: the device is lost to the
 * process. Either way, a later call of the program reports the cause. */
enum {
  /* Do not trap. The host promises to use no result before it has waited for the stream and asked
   * Kiln for failures. */
  KILN_DEFER_FAULTS = 1,
  KILN_MAY_FAULT = 2 /* a call adds this to KILN_DEFER_FAULTS if it queues such a kernel */
};

/* What the host lends to a call. Later versions only add fields at the end. */
typedef struct KilnContext KilnContext;
struct KilnContext {
  uint32_t size;    /* sizeof(KilnContext) */
  uint16_t version; /* KILN_ABI_VERSION */
  uint16_t flags;   /* 0, or as above */
  KilnDevice device;
  void* stream;
  void* user;

  /* `value` arrives with device, type, shape and strides. Sets `data`, aligned to 16 bytes, and
   * `owner`; for KILN_FOR_TENSOR it also points shape and strides at copies that last until `free`.
   * Reports its own failure. */
  KilnStatus (*allocate)(KilnContext* context, KilnValue* value, int32_t purpose);
  /* Releases an allocation or a callee's result, in the order of `stream`. */
  void (*free)(KilnContext* context, KilnValue* value);
  /* Runs each task of [0, count) once, on any threads, and returns when all are done. */
  void (*parallel_for)(KilnContext* context, int64_t count, KilnTasks tasks, const void* closure);
  void (*report)(KilnContext* context, KilnStatus status, const char* message);
};

/* Arguments are borrowed. A result that arrives as KILN_VALUE_NONE is allocated and then belongs to
 * the caller. One that arrives as a tensor is filled: it must have the declared strides, be aligned
 * to 16 bytes on a GPU, and overlap no argument. A failed call keeps nothing that it allocated. */
typedef KilnStatus (*KilnFunction)(KilnContext* context, const KilnValue* arguments,
                                   int32_t argument_count, KilnValue* results,
                                   int32_t result_count);

/* Fills `context` with Kiln's own allocator, threads and error store, on the default stream. */
void kiln_context_init(KilnContext* context, KilnDevice device);

/* The last message that this thread reported through a context from kiln_context_init. */
const char* kiln_last_error(void);

#ifdef __cplusplus
}
#endif

#endif /* KILN_ABI_H_ */
