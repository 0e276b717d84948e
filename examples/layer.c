/* Runs one token twice in a batch on the CPU: without an adapter, and with one.
 *   layer_c tests/cases/qwen3_moe/model 1 tests/cases/qwen3_moe/adapters/fused_r4 */
#include <moiety/moiety.h>
#include <stdio.h>
#include <stdlib.h>

static void check(moiety_status status) {
  if (status == MOIETY_OK) return;
  fprintf(stderr, "%s\n", moiety_last_error());
  exit(1);
}

int main(int argc, char** argv) {
  if (argc != 4) {
    fprintf(stderr, "usage: %s MODEL LAYER ADAPTER\n", argv[0]);
    return 2;
  }
  const moiety_device cpu = {MOIETY_CPU, 0};
  moiety_options options;
  moiety_options_init(&options, sizeof options);
  options.device = cpu;

  moiety_layer* layer = NULL;
  int32_t adapter_ids[2] = {-1, -1};
  check(moiety_layer_load(argv[1], atoi(argv[2]), &options, &layer));
  check(moiety_adapter_load(layer, MOIETY_DEFAULT, argv[3], NULL, NULL, &adapter_ids[1]));

  moiety_weights weights;
  moiety_weights_init(&weights, sizeof weights);
  check(moiety_describe(layer, NULL, NULL, &weights));
  const int64_t hidden = weights.router.shape[1];
  const int64_t shape[2] = {2, hidden};

  void* memory = NULL;
  check(moiety_allocate(cpu, 2 * hidden * sizeof(float), &memory));
  float* rows = memory;
  for (int64_t i = 0; i < hidden; ++i) rows[i] = rows[hidden + i] = (float)(i % 5 - 2);

  moiety_batch batch;
  moiety_batch_init(&batch, sizeof batch);
  check(moiety_tensor_init(&batch.input, rows, MOIETY_F32, cpu, 2, shape));
  check(moiety_tensor_init(&batch.adapter_ids, adapter_ids, MOIETY_I32, cpu, 1, shape));
  batch.output = batch.input;
  check(moiety_forward(layer, &batch, NULL, 0, NULL));
  printf("base %.2f, adapted %.2f\n", rows[0], rows[hidden]);

  moiety_free(cpu, memory);
  moiety_layer_destroy(layer);
  return 0;
}
