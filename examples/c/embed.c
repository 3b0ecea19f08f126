/* Runs an exported MiniLM with no Python, on the token ids that are its arguments.
 *
 *   tilery compile model.onnx -o libminilm.so --header minilm.h
 *   cc embed.c -I. -L. -lminilm -Wl,-rpath,'$ORIGIN' -o embed
 *   ./embed 101 7592 2088 102
 */
#include <stdio.h>

#include "minilm.h"

enum { MOST_TOKENS = 512 };

int main(int argc, char **argv) {
  int64_t ids[MOST_TOKENS], mask[MOST_TOKENS], types[MOST_TOKENS], shape[2] = {1, argc - 1};
  if (argc < 2 || argc > MOST_TOKENS + 1) {
    fprintf(stderr, "usage: %s TOKEN_ID...\n", argv[0]);
    return 2;
  }
  for (int i = 0; i < argc - 1; i++) {
    ids[i] = atoll(argv[i + 1]);
    mask[i] = 1;
    types[i] = 0;
  }

  minilm_main_call call = {0};
  if (minilm_main(&call, ids, shape, mask, shape, types, shape)) {
    fprintf(stderr, "%s\n", call.options.error ? call.options.error : "Out of memory.");
    free(call.options.error);
    return 1;
  }

  /* The embedding is the mean over the tokens. */
  const float *hidden = call.out_last_hidden_state.data;
  int64_t length = call.out_last_hidden_state.shape[1], width = call.out_last_hidden_state.shape[2];
  for (int64_t column = 0; column < width; column++) {
    double sum = 0;
    for (int64_t token = 0; token < length; token++) sum += hidden[token * width + column];
    printf("%.7g\n", sum / length);
  }
  free(call.out_last_hidden_state.data);
  return 0;
}
