/* Generates a language model's greedy text, with no Python, PyTorch or compiler in the process.
 *
 *   python export.py out
 *   cc main.c out/model.o -Iout -I$KILN/include -L$KILN/lib -lkiln_runtime -lm -o generate
 *   ./generate out 30
 *
 * $KILN is the folder of the Python package. For a GPU, add `--target cuda:sm_90` to the first
 * command. Further arguments are the numbers of a prompt's tokens, in place of the exported prompt.
 */
#include <kiln/gpu.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"
#include "settings.h"

static void fail(const char* message, const char* detail) {
  fprintf(stderr, "%s%s\n", message, detail);
  exit(1);
}

static void check(KilnStatus status) {
  if (status != KILN_OK) fail("", kiln_last_error());
}

static void* read_file(const char* folder, const char* name, int64_t* bytes) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE* file = fopen(path, "rb");
  if (file == NULL || fseek(file, 0, SEEK_END) != 0) fail("cannot open ", path);
  *bytes = ftell(file);
  rewind(file);
  void* contents = malloc(*bytes);
  if (contents == NULL || fread(contents, *bytes, 1, file) != 1) fail("cannot read ", path);
  fclose(file);
  return contents;
}

/* A copy in the device's memory, which `context->free` releases. */
static KilnValue upload(KilnContext* context, const void* contents, int64_t bytes) {
  KilnValue value = {
      .kind = KILN_VALUE_TENSOR,
      .as.tensor = {
          .device = context->device, .ndim = 1, .dtype = {KILN_UINT, 8, 1}, .shape = &bytes}};
  check(context->allocate(context, &value, KILN_FOR_TENSOR));
  check(kiln_gpu_copy_to_device(context, value.as.tensor.data, contents, bytes));
  return value;
}

/* The vocabulary holds where each token's bytes start, and then all the bytes. */
static void print_token(const int64_t* vocabulary, int64_t token) {
  if (token < 0 || token >= MODEL_VOCABULARY) return;
  const char* bytes = (const char*)(vocabulary + MODEL_VOCABULARY + 1);
  fwrite(bytes + vocabulary[token], 1, vocabulary[token + 1] - vocabulary[token], stdout);
  fflush(stdout);
}

int main(int argc, char** argv) {
  if (argc < 3) fail("usage: generate FOLDER COUNT [TOKEN...]", "");
  static int64_t prompt[MODEL_CONTEXT] = {MODEL_PROMPT};
  const int64_t exported_length = sizeof((int64_t[]){MODEL_PROMPT}) / sizeof(int64_t);
  const int64_t length = argc > 3 ? argc - 3 : exported_length;
  const int64_t count = atoll(argv[2]);
  if (count < 1 || count > MODEL_CONTEXT - length) fail("the text does not fit the context", "");
  for (int i = 3; i < argc; ++i) prompt[i - 3] = atoll(argv[i]);

  KilnContext context;
  kiln_context_init(&context, (KilnDevice){MODEL_DEVICE, 0});
  int64_t bytes = 0;
  int64_t* vocabulary = read_file(argv[1], "vocabulary.bin", &bytes);
  void* weights = read_file(argv[1], "weights.bin", &bytes);
  KilnValue state = upload(&context, weights, bytes);
  free(weights);
  /* A result may not overlap an argument, so the last token takes turns in two places. */
  KilnValue tokens[] = {upload(&context, prompt, sizeof prompt),
                        upload(&context, prompt, sizeof prompt[0])};

  char* base = state.as.tensor.data;
  for (int64_t i = 0; i < length; ++i) print_token(vocabulary, prompt[i]);
  for (int64_t step = 0; step < count; ++step) {
    const int64_t* last = tokens[step % 2].as.tensor.data;
    int64_t* next = tokens[1 - step % 2].as.tensor.data;
    check(step == 0 ? model_prefill_typed(&context, MODEL_STATE(base), last, length, next)
                    : model_decode_typed(&context, MODEL_STATE(base), last, next));
    int64_t token = 0;
    check(kiln_gpu_copy_to_host(&context, &token, next, sizeof token));
    print_token(vocabulary, token);
    if (MODEL_IS_END(token)) break;
  }
  putchar('\n');

  context.free(&context, &tokens[1]);
  context.free(&context, &tokens[0]);
  context.free(&context, &state);
  free(vocabulary);
  return 0;
}
