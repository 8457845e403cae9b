/* Calls an exported object, with no compiler, LLVM or Python in the process.
 *
 *   kiln compile ops.kir -o ops.o
 *   cc main.c ops.o -I. -I$KILN/include -L$KILN/lib -lkiln_runtime -lm
 *
 * $KILN is the folder of the Python package, or the prefix of `cmake --install`. For a GPU, add
 * `--target cuda:sm_90` to the first command and `-DON_GPU` to the second.
 */
#include <kiln/gpu.h>
#include <math.h>
#include <stdio.h>

#include "ops.h"

#ifdef ON_GPU
static const KilnDevice kDevice = {KILN_CUDA, 0};
#else
static const KilnDevice kDevice = {KILN_CPU, 0};
#endif

enum { kRows = 3, kColumns = 1000 };

static int fail(const char* message) {
  fprintf(stderr, "%s\n", message);
  return 1;
}

int main(void) {
  static float x[kRows][kColumns];
  static float y[kRows][kColumns];
  for (int row = 0; row < kRows; ++row) {
    for (int column = 0; column < kColumns; ++column) x[row][column] = sinf(row + column);
  }

  KilnContext context;
  kiln_context_init(&context, kDevice);
  int64_t shape[] = {kRows, kColumns};
  KilnValue argument = {
      .kind = KILN_VALUE_TENSOR,
      .as.tensor = {.device = kDevice, .ndim = 2, .dtype = {KILN_FLOAT, 32, 1}, .shape = shape}};
  if (context.allocate(&context, &argument, KILN_FOR_TENSOR)) return fail(kiln_last_error());
  if (kiln_gpu_copy_to_device(&context, argument.as.tensor.data, x, sizeof x)) {
    return fail(kiln_last_error());
  }

  KilnValue result = {.kind = KILN_VALUE_NONE};
  if (ops_softmax(&context, &argument, 1, &result, 1)) return fail(kiln_last_error());
  if (kiln_gpu_copy_to_host(&context, y, result.as.tensor.data, sizeof y)) {
    return fail(kiln_last_error());
  }
  context.free(&context, &result);
  context.free(&context, &argument);

  for (int row = 0; row < kRows; ++row) {
    double sum = 0;
    for (int column = 0; column < kColumns; ++column) sum += exp(x[row][column]);
    for (int column = 0; column < kColumns; ++column) {
      const double expected = exp(x[row][column]) / sum;
      if (!(fabs(y[row][column] - expected) < 1e-5 * expected)) return fail("wrong result");
    }
  }
  printf("softmax of %d x %d is right\n", kRows, kColumns);
  return 0;
}
