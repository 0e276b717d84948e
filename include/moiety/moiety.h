/* The C interface. Its fields mean what those of the same names mean in the C++ headers beside this one.
 * T is tokens, H the hidden size, I an expert's width, E experts, k experts for each token, r an adapter's rank.
 *
 * A struct that starts with `struct_size` may grow at its end. Start it with its init function, which sets the
 * defaults; a program then runs against later versions of the library without being compiled again. Other structs keep
 * their size. A field called `reserved` must be zero: later versions give it a meaning. */
#ifndef MOIETY_MOIETY_H
#define MOIETY_MOIETY_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors ---- */

typedef int32_t moiety_status;
enum {
  MOIETY_OK,
  MOIETY_INVALID_ARGUMENT,
  MOIETY_BAD_FILE,
  MOIETY_UNSUPPORTED,
  MOIETY_OUT_OF_MEMORY,
  MOIETY_DEVICE_ERROR,
  MOIETY_COMMUNICATION_ERROR,
  MOIETY_CALLBACK_FAILED, /* a hook or a registered back end did not return MOIETY_OK */
  MOIETY_INTERNAL_ERROR
};

/** The message of this thread's last failure, valid until its next. It names the file or argument, and the cause. */
const char* moiety_last_error(void);
const char* moiety_version(void);

/* ---- Tensors ---- */

enum { MOIETY_DEFAULT = -1 }; /* in place of a dtype, a device's kind, an adapter's id or a layout */
enum { MOIETY_F32, MOIETY_F16, MOIETY_BF16, MOIETY_I32, MOIETY_I64, MOIETY_U8, MOIETY_F8_E4M3, MOIETY_F8_E8M0 };
enum { MOIETY_CPU, MOIETY_CUDA };
enum { MOIETY_MAX_DIMS = 4 };

typedef struct moiety_device {
  int32_t kind;
  int32_t index;
} moiety_device;

/** A cudaStream_t. The CPU ignores it: there, a call has finished when it returns. */
typedef void* moiety_stream;

/** Memory that someone else owns. Strides count elements and may be zero. An `ndim` of 0 means "not given". */
typedef struct moiety_tensor {
  void* data;
  moiety_device device;
  int32_t dtype;
  int32_t ndim;
  int64_t shape[MOIETY_MAX_DIMS];
  int64_t strides[MOIETY_MAX_DIMS];
} moiety_tensor;

/** Describes a contiguous tensor. */
moiety_status moiety_tensor_init(moiety_tensor* tensor, const void* data, int32_t dtype, moiety_device device,
                                 int32_t ndim, const int64_t* shape);
/** Between any devices and strides, converting among float types or among integer types. */
moiety_status moiety_copy(const moiety_tensor* to, const moiety_tensor* from, moiety_stream stream);
/** Device memory, for a program that does not link CUDA itself. */
moiety_status moiety_allocate(moiety_device device, size_t bytes, void** memory);
void moiety_free(moiety_device device, void* memory);
moiety_status moiety_synchronize(moiety_device device, moiety_stream stream);

/* ---- What a layer computes ---- */

enum { MOIETY_ACTIVATION_SILU, MOIETY_ACTIVATION_GELU, MOIETY_ACTIVATION_GELU_TANH, MOIETY_ACTIVATION_RELU2 };
enum {
  MOIETY_SCORING_SOFTMAX,
  MOIETY_SCORING_TOP_K_SOFTMAX,
  MOIETY_SCORING_SIGMOID,
  MOIETY_SCORING_PLAIN,
  MOIETY_SCORING_SPARSE_MIXER,
  MOIETY_SCORING_SQRT_SOFTPLUS
};
enum { MOIETY_GROUP_SCORE_MAX, MOIETY_GROUP_SCORE_TOP_TWO_SUM };

typedef struct moiety_config {
  size_t struct_size;
  int32_t top_k;
  int32_t activation;
  float alpha;
  float limit;
  float up_offset;
  int32_t weight_on_input;
  float routed_scaling_factor;
  int32_t no_combine;
  /* The router's. */
  int32_t scoring;
  int32_t renormalize;
  int32_t groups;
  int32_t top_groups;
  int32_t group_score;
  float soft_cap;
  float jitter;
  int32_t reserved;
} moiety_config;
void moiety_config_init(moiety_config* config, size_t struct_size);

enum { MOIETY_WEIGHTS_PLAIN, MOIETY_WEIGHTS_INT4, MOIETY_WEIGHTS_INT8, MOIETY_WEIGHTS_FP8, MOIETY_WEIGHTS_FP4 };

/** All zero for plain weights. */
typedef struct moiety_quantization {
  int32_t format;
  int32_t dtype; /* of the activations and the adapters */
  int64_t in;
  int64_t group_size;
  int64_t block_rows;         /* 0 stands for 1 */
  moiety_tensor scales;       /* [E, ceil(out / block_rows), groups] */
  moiety_tensor zeros;        /* [E, out, groups]; optional */
  moiety_tensor group_index;  /* [E, in]; optional */
  moiety_tensor global_scale; /* [E]; optional */
} moiety_quantization;

typedef struct moiety_projection {
  moiety_tensor weight; /* [E, out, in], or packed as `quantization` says */
  moiety_tensor bias;   /* [E, out]; optional */
  moiety_quantization quantization;
  const void* reserved;
} moiety_projection;

typedef struct moiety_expert_weights {
  moiety_projection gate; /* optional */
  moiety_projection up;
  moiety_projection down;
} moiety_expert_weights;

typedef struct moiety_weights {
  size_t struct_size;
  moiety_expert_weights routed;
  moiety_expert_weights shared; /* optional, with E = 1 */
  /* For a whole layer only, and optional bar `router`. */
  moiety_tensor router;         /* [E, H] */
  moiety_tensor router_bias;    /* [E] */
  moiety_tensor selection_bias; /* [E] */
  moiety_tensor shared_gate;    /* [1, H] */
  moiety_projection latent_in;  /* [1, D, H] */
  moiety_projection latent_out; /* [1, H, D] */
  moiety_tensor expert_scale;   /* [E] */
} moiety_weights;
void moiety_weights_init(moiety_weights* weights, size_t struct_size);

/** One call. Every tensor is on the layer's device, with any strides. Only `input` and `output` are always needed. */
typedef struct moiety_batch {
  size_t struct_size;
  moiety_tensor input;  /* [T, H] */
  moiety_tensor output; /* [T, H], or [T, k, H] with no_combine; it may be `input` */
  /* Adapters by token, or by request. An id of -1 means none. */
  moiety_tensor adapter_ids;     /* [T] */
  moiety_tensor seg_indptr;      /* [requests + 1] */
  moiety_tensor req_to_lora;     /* [requests] */
  moiety_tensor adapter_enabled; /* by id */
  moiety_tensor adapter_ranks;   /* by id */
  /* The routing, [T, k]. The experts alone need it; a whole layer replays it in place of its router. */
  moiety_tensor expert_ids;
  moiety_tensor expert_weights;
  /* For the experts alone. With slab_counts the input is E slabs of T / E rows, and there is no routing. */
  moiety_tensor expert_map;     /* the local expert for each id, or -1 */
  moiety_tensor shared_weights; /* [T] */
  moiety_tensor input_scales;   /* of an E4M3 input: [T, 1] or [T, ceil(H / 128)]; T may be split as [E, T / E] */
  moiety_tensor slab_counts;    /* [E]: how many rows of each slab are in use. The other rows of the output stay */
  int64_t expected_pairs;       /* about how many pairs reach these experts, or 0; it affects only the speed */
  /* For a whole layer. */
  moiety_tensor router_logits;  /* [T, E]: used in place of the router's product */
  moiety_tensor record_ids;     /* [T, k]: receives the routing */
  moiety_tensor record_weights; /* [T, k] */
  const int64_t* token_counts;  /* for a reduce-scatter: how many of the tokens each rank gets */
  size_t token_count_ranks;     /* how many counts there are */
} moiety_batch;
void moiety_batch_init(moiety_batch* batch, size_t struct_size);

/* ---- Hooks ---- */

typedef struct moiety_hook_call {
  size_t struct_size;
  const moiety_batch* batch;
  moiety_tensor input;  /* the projection's: [T, H] for gate and up, [T, k, I] for down */
  moiety_tensor values; /* f32, to change in place: [T, k, 2I] gate then up ([T, k, I] ungated), or [T, k, H] */
  moiety_stream stream;
  int32_t shared; /* this call is for the shared expert, and k is 1 */
  int32_t reserved;
} moiety_hook_call;

/** Anything but MOIETY_OK ends the forward, which returns MOIETY_CALLBACK_FAILED. */
typedef moiety_status (*moiety_hook)(void* user, const moiety_hook_call* call);

/* ---- Several ranks ---- */

/** Layers keep what it stands for alive, so it may be destroyed once they are made. */
typedef struct moiety_communicator moiety_communicator;

typedef struct moiety_message {
  void* data;
  size_t bytes;
  int32_t peer; /* it may be this rank */
} moiety_message;

/** A transport of your own. `exchange` and `all_reduce` start a transfer, and set a ticket that `wait` gets once; one
 * that finishes them at once needs no `wait`. None may wait for ever. `abort` and `release` are optional. */
typedef struct moiety_transport {
  size_t struct_size;
  void* user;
  int32_t rank;
  int32_t size;
  moiety_device device;
  moiety_status (*exchange)(void* user, const moiety_message* sends, size_t send_count, const moiety_message* receives,
                            size_t receive_count, moiety_stream stream, int64_t* ticket);
  moiety_status (*all_reduce)(void* user, const moiety_tensor* values, moiety_stream stream, int64_t* ticket);
  moiety_status (*wait)(void* user, int64_t ticket, moiety_stream stream);
  void (*abort)(void* user);
  void (*release)(void* user);
  /** On a GPU, set it if `exchange` waits for its stream. Layers then send nothing more once the ranks differ.
   * Otherwise the transport may then be given messages that do not match, and must fail without harm. */
  int32_t synchronous;
  int32_t reserved;
} moiety_transport;
void moiety_transport_init(moiety_transport* transport, size_t struct_size);
moiety_status moiety_communicator_create(const moiety_transport* transport, moiety_communicator** communicator);

enum { MOIETY_NCCL_ID_BYTES = 128 };
/** One rank fills `id`, and gives it to the others by any means. Then all connect at once. */
moiety_status moiety_make_nccl_id(void* id);
moiety_status moiety_connect_nccl(const void* id, int32_t rank, int32_t size, moiety_device device,
                                  double timeout_seconds, moiety_communicator** communicator);
/** Fails if a transfer has, as one in a replayed graph may. It does not wait. */
moiety_status moiety_communicator_check(const moiety_communicator* communicator);
void moiety_communicator_destroy(moiety_communicator* communicator);

enum { MOIETY_PAYLOAD_PLAIN, MOIETY_PAYLOAD_FP8, MOIETY_PAYLOAD_NVFP4 };
enum { MOIETY_REDUCTION_ALL_REDUCE, MOIETY_REDUCTION_REDUCE_SCATTER, MOIETY_REDUCTION_NONE };
enum { MOIETY_OVERLAP_NONE, MOIETY_OVERLAP_SINGLE_BATCH, MOIETY_OVERLAP_TWO_BATCH };

typedef struct moiety_parallel {
  size_t struct_size;
  const moiety_communicator* expert_group;
  const moiety_communicator* tensor_group;
  const char* dispatcher;         /* null for "standard" */
  const int32_t* placement;       /* optional: the experts of each rank of expert_group, end to end */
  const size_t* placement_counts; /* how many each of them has */
  int32_t capacity;
  int32_t peer_capacity;
  int32_t payload;
  int32_t reduction;
  int32_t overlap;
  int32_t fully_sharded_adapters;
} moiety_parallel;
void moiety_parallel_init(moiety_parallel* parallel, size_t struct_size);

/* ---- Layers ---- */

/** A whole MoE block, its experts alone, or a Linear. */
typedef struct moiety_layer moiety_layer;

/** Slice `index` of `count` nearly equal ones. All zero for the default. */
typedef struct moiety_shard {
  int32_t index;
  int32_t count;
} moiety_shard;

/** Wherever a function takes options, null stands for the defaults. */
typedef struct moiety_options {
  size_t struct_size;
  const char* backend; /* null for "auto" */
  int32_t threads;
  int32_t max_adapters;
  int32_t max_rank;
  int32_t adapters_as_hooks;
  int32_t fp8_activations;
  int32_t max_sms;
  size_t max_workspace_bytes;
  moiety_hook after_gate_up;
  moiety_hook after_down;
  void* hook_user;
  /* For a whole layer. */
  const int32_t* local_experts; /* the routed experts that it holds; none for all */
  size_t local_expert_count;
  moiety_shard shard;              /* the slice of their width that it holds; by default all */
  moiety_shard shared_shard;       /* the shared expert's; by default the same */
  const moiety_parallel* parallel; /* null for one rank */
  /* For moiety_layer_load. */
  moiety_device device; /* by default a usable GPU, or else the CPU */
  int32_t dtype;        /* by default the checkpoint's */
  int32_t no_combine;
  int32_t quantize;   /* the format to round the routed experts to; by default MOIETY_WEIGHTS_PLAIN, for none */
  int32_t group_size; /* of that format; by default -1, for 32 with int4 and 128 otherwise */
} moiety_options;
void moiety_options_init(moiety_options* options, size_t struct_size);

/** Layer `index` of the Hugging Face checkpoint in `folder`. */
moiety_status moiety_layer_load(const char* folder, int32_t index, const moiety_options* options, moiety_layer** layer);
/** A whole layer over the caller's weights. They are read in place, so they must outlive it. */
moiety_status moiety_layer_create(const moiety_config* config, const moiety_weights* weights,
                                  const moiety_options* options, moiety_layer** layer);
/** As moiety_layer_create, without a router: each call brings its routing. */
moiety_status moiety_experts_create(const moiety_config* config, const moiety_weights* weights,
                                    const moiety_options* options, moiety_layer** layer);
void moiety_layer_destroy(moiety_layer* layer);

typedef struct moiety_info {
  size_t struct_size;
  const char* backend; /* valid while the layer lives */
  moiety_device device;
  size_t bytes;         /* all that the layer owns, bar its adapters and its own workspace; for experts, their copies */
  size_t copied_bytes;  /* of weights that the back end could not read in place */
  size_t adapter_bytes; /* of the loaded adapters */
  int32_t adapters;     /* how many are loaded */
  int32_t max_adapters;
} moiety_info;
void moiety_info_init(moiety_info* info, size_t struct_size);

/** Fills those of `info`, `config` and `weights` that are not null. Start each with its init function. */
moiety_status moiety_describe(moiety_layer* layer, moiety_info* info, moiety_config* config, moiety_weights* weights);
/** Call it after writing to the weights, so that any copy of them follows. Captured graphs stay valid. */
moiety_status moiety_weights_changed(moiety_layer* layer, moiety_stream stream);
/** Copies each of `values`, of any float type and device, over the tensor of a whole layer that `weights` gives, as
 * moiety_describe does. A forward sees all of the old values or all of the new. If it fails, nothing has changed. */
moiety_status moiety_update_weights(moiety_layer* layer, const moiety_tensor* weights, const moiety_tensor* values,
                                    size_t count, moiety_stream stream);
/** cudaGraphLaunch(executable, stream), but never in the middle of another thread's change to a layer. */
moiety_status moiety_launch_graph(void* executable, moiety_stream stream);

/** Enough for any batch of up to `tokens` tokens, bar slabs. */
moiety_status moiety_workspace_bytes(const moiety_layer* layer, int64_t tokens, size_t* bytes);
/** For the experts alone: enough for masked slabs of up to `rows` rows in all. */
moiety_status moiety_slab_workspace_bytes(const moiety_layer* layer, int64_t rows, size_t* bytes);
/** With a workspace it neither allocates nor synchronises, can be captured in a CUDA graph, and can be called by
 * several threads at once, each with its own. A whole layer also takes null, and then uses its own, one call at a time.
 */
moiety_status moiety_forward(moiety_layer* layer, const moiety_batch* batch, void* workspace, size_t workspace_bytes,
                             moiety_stream stream);
/** Sizes a whole layer's own workspace for up to `tokens` tokens, so that such calls allocate nothing. */
moiety_status moiety_reserve(moiety_layer* layer, int64_t tokens);
/** moiety_forward in steps, between which other work may come. The batch's tensors, the workspace and the layer must
 * last until moiety_combine, which ends the call whatever it returns, and runs the experts if they have not run. */
typedef struct moiety_pending_call moiety_pending_call;
moiety_status moiety_dispatch(moiety_layer* layer, const moiety_batch* batch, void* workspace, size_t workspace_bytes,
                              moiety_stream stream, moiety_pending_call** call);
moiety_status moiety_run_experts(moiety_pending_call* call);
moiety_status moiety_combine(moiety_pending_call* call);
/** The router alone: fills `record_ids` and `record_weights`. It needs a workspace. */
moiety_status moiety_route(const moiety_layer* layer, const moiety_batch* batch, void* workspace,
                           size_t workspace_bytes, moiety_stream stream);

enum { MOIETY_FAULT_BAD_EXPERT_ID = 1, MOIETY_FAULT_BAD_ADAPTER_ID = 2, MOIETY_FAULT_OVER_CAPACITY = 4 };
/** Waits for `stream`, then gives and clears the bits that the GPU set where the CPU would have failed. Otherwise a
 * later call fails for them. */
moiety_status moiety_take_faults(moiety_layer* layer, moiety_stream stream, uint32_t* faults);

/* ---- A Linear: a dense product with an adapter for each token, and one or more outputs. ----
 * The functions for adapters as tensors, workspaces, faults, moiety_describe's info and moiety_weights_changed take it
 * too. A moiety_lora's `target` is then the index of an output. */

enum { MOIETY_MAX_OUTPUTS = 10 };

/** `weights` has a [1, out, in] for each output. They are read in place, so they must outlive it. */
moiety_status moiety_linear_create(const moiety_projection* weights, size_t count, const moiety_options* options,
                                   moiety_layer** layer);
/** Without weights it has only moiety_linear_add_update. `dtype` is that of the adapters. */
moiety_status moiety_linear_from_shape(int64_t in, const int64_t* outs, size_t count, int32_t dtype,
                                       moiety_device device, const moiety_options* options, moiety_layer** layer);
/** outputs[i] = W x + bias + scale * B A x. `batch` has only the input and the adapters. */
moiety_status moiety_linear_forward(const moiety_layer* layer, const moiety_batch* batch, const moiety_tensor* outputs,
                                    size_t count, void* workspace, size_t workspace_bytes, moiety_stream stream);
/** outputs[i] += scale * B A x. `outputs_ready` is null, or a cudaEvent_t that only the writes wait for. */
moiety_status moiety_linear_add_update(const moiety_layer* layer, const moiety_batch* batch,
                                       const moiety_tensor* outputs, size_t count, void* outputs_ready, void* workspace,
                                       size_t workspace_bytes, moiety_stream stream);

/* ---- Adapters. A change comes wholly before or after each forward, and one that fails changes nothing. ---- */

enum {
  MOIETY_TARGET_GATE,
  MOIETY_TARGET_UP,
  MOIETY_TARGET_DOWN,
  MOIETY_TARGET_SHARED_GATE,
  MOIETY_TARGET_SHARED_UP,
  MOIETY_TARGET_SHARED_DOWN,
  MOIETY_TARGET_ROUTER,
  MOIETY_TARGET_SHARED_EXPERT_GATE,
  MOIETY_TARGET_LATENT_IN,
  MOIETY_TARGET_LATENT_OUT
};

/** The update scale * B A of one target. An adapter is an array of these. */
typedef struct moiety_lora {
  int32_t target;
  float scale;
  moiety_tensor a; /* [E or 1, r, in] */
  moiety_tensor b; /* [E or 1, out, r] */
  const void* reserved;
} moiety_lora;

enum { MOIETY_ORIENTATION_STANDARD, MOIETY_ORIENTATION_SWAPPED };
enum { MOIETY_COLUMNS_RANK_MAJOR, MOIETY_COLUMNS_GROUPED_BY_EXPERT };
enum { MOIETY_GATE_UP_INTERLEAVED, MOIETY_GATE_UP_HALVES };
enum { MOIETY_PAIR_ORDER_UP_FIRST, MOIETY_PAIR_ORDER_DOWN_FIRST };

typedef struct moiety_adapter_options {
  size_t struct_size;
  /* How to read a fused adapter whose files cannot tell. Without the option that settles it, it is refused. */
  int32_t orientation;
  int32_t columns;
  int32_t gate_up;
  void (*note)(void* user, const char* text); /* null prints notes to standard error */
  void* note_user;
  int32_t pair_order; /* another option for fused adapters */
  int32_t reserved;
} moiety_adapter_options;
void moiety_adapter_options_init(moiety_adapter_options* options, size_t struct_size);

/** Loads the PEFT adapter in `folder` under the id `slot`, in place of any adapter that has it, or with
 * MOIETY_DEFAULT under an id that the layer has never used. `id` receives the id, and may be null. */
moiety_status moiety_adapter_load(moiety_layer* layer, int32_t slot, const char* folder,
                                  const moiety_adapter_options* options, moiety_stream stream, int32_t* id);
/** As moiety_adapter_load, copying tensors of any device, strides and float types. */
moiety_status moiety_adapter_copy(moiety_layer* layer, int32_t slot, const moiety_lora* loras, size_t count,
                                  moiety_stream stream, int32_t* id);
/** Makes adapter `id` read the caller's tensors in place. The caller keeps them alive. */
moiety_status moiety_adapter_attach(moiety_layer* layer, int32_t id, const moiety_lora* loras, size_t count,
                                    moiety_stream stream);
moiety_status moiety_adapter_unload(moiety_layer* layer, int32_t id, moiety_stream stream);
/** `count` receives how many ids are in use, and `ids` the lowest `capacity` of them, in order. With a capacity of 0,
 * `ids` may be null. */
moiety_status moiety_adapter_ids(moiety_layer* layer, int32_t* ids, size_t capacity, size_t* count);
/** The memory that moiety_adapter_copy would take. */
moiety_status moiety_adapter_bytes(moiety_layer* layer, const moiety_lora* loras, size_t count, size_t* bytes);
moiety_status moiety_adapter_check_finite(const moiety_lora* loras, size_t count, moiety_stream stream);

/** An adapter that owns its tensors, on the host. It may outlive its layer. */
typedef struct moiety_host_adapter {
  const moiety_lora* loras;
  size_t count;
} moiety_host_adapter;

/** Reads what moiety_adapter_load would load, and changes nothing. Give its fields to moiety_adapter_bytes or
 * moiety_adapter_copy, and then destroy it. */
moiety_status moiety_adapter_read(const moiety_layer* layer, const char* folder, const moiety_adapter_options* options,
                                  moiety_host_adapter** adapter);
void moiety_host_adapter_destroy(moiety_host_adapter* adapter);

/** Describes the checkpoint or adapter in `folder` as JSON, valid until this thread's next call of this function. For
 * an adapter, `model` is the checkpoint that it must fit, or null. */
moiety_status moiety_inspect(const char* folder, const char* model, const moiety_adapter_options* options,
                             const char** json);

/* ---- The backward pass. The base weights are frozen, so they get no gradients. ----
 * A layer with hooks, several ranks or a registered back end has none, and gives MOIETY_UNSUPPORTED. */

/** What a forward leaves for its backward. It owns nothing, and may be copied. */
typedef struct moiety_saved {
  void* memory; /* as the forward was given it. Its contents may be moved, if this then follows them */
  size_t bytes;
  uint64_t stamp[8]; /* moiety's own */
} moiety_saved;

/** Where the gradients of one adapter's factors go. Each `a` and `b` is optional, and has its factor's shape; `scale`
 * is not read. If the adapter's gate and up have one tensor as `a`, give them one here, which gets the sum. */
typedef struct moiety_adapter_gradients {
  int32_t id;
  int32_t reserved;
  const moiety_lora* loras;
  size_t count;
} moiety_adapter_gradients;

/** The tensors are of any float type, with any strides. */
typedef struct moiety_gradients {
  size_t struct_size;
  /* Given. */
  moiety_tensor output; /* of the output's shape; not for a Linear */
  moiety_tensor logits; /* [T, E], optional: of what moiety_logits gives */
  /* Results, for the batch's tensors of the same names. Each is optional, is written whole, and overlaps nothing. */
  moiety_tensor input;
  moiety_tensor expert_weights;
  moiety_tensor shared_weights;
  moiety_tensor router_logits;
  const moiety_adapter_gradients* adapters; /* each id at most once */
  size_t adapter_count;
} moiety_gradients;
void moiety_gradients_init(moiety_gradients* gradients, size_t struct_size);

/** What a forward of `tokens` tokens keeps for its backward; 0 for a Linear. */
moiety_status moiety_saved_bytes(const moiety_layer* layer, int64_t tokens, size_t* bytes);
/** As moiety_forward, to the bit, and keeps what a backward needs in `memory`, which is on the layer's device and
 * aligned to 16 bytes. It needs a workspace, and the output must not be the input. */
moiety_status moiety_forward_for_backward(const moiety_layer* layer, const moiety_batch* batch, void* memory,
                                          size_t memory_bytes, void* workspace, size_t workspace_bytes,
                                          moiety_stream stream, moiety_saved* saved);
/** Fills `logits`, [T, E], with those of a whole layer's router in that forward, after the cap and the bias. */
moiety_status moiety_logits(const moiety_layer* layer, const moiety_saved* saved, const moiety_tensor* logits,
                            moiety_stream stream);
moiety_status moiety_backward_workspace_bytes(const moiety_layer* layer, int64_t tokens, size_t* bytes);
/** `batch` is the forward's, with the same values; its output is not read. It keeps the contracts of moiety_forward,
 * and may be repeated. It fails if an adapter of the forward's time has been replaced or unloaded. */
moiety_status moiety_backward(const moiety_layer* layer, const moiety_saved* saved, const moiety_batch* batch,
                              const moiety_gradients* gradients, void* workspace, size_t workspace_bytes,
                              moiety_stream stream);

/** Call it before the moiety_linear_forward or moiety_linear_add_update that a backward will follow. */
moiety_status moiety_linear_save(const moiety_layer* layer, moiety_saved* saved);
/** As moiety_backward. A gradient of an output that is not given counts as zeros. */
moiety_status moiety_linear_backward(const moiety_layer* layer, const moiety_saved* saved, const moiety_batch* batch,
                                     const moiety_tensor* output_gradients, size_t count,
                                     const moiety_gradients* gradients, void* workspace, size_t workspace_bytes,
                                     moiety_stream stream);
/** The same for moiety_linear_add_update. The input's gradient is the update's term alone. */
moiety_status moiety_linear_backward_of_update(const moiety_layer* layer, const moiety_saved* saved,
                                               const moiety_batch* batch, const moiety_tensor* output_gradients,
                                               size_t count, const moiety_gradients* gradients, void* workspace,
                                               size_t workspace_bytes, moiety_stream stream);

/* ---- Back ends of the user's own. Adapters reach them as hooks. ---- */

/** Valid during the callback. The tensors' memory is valid while the layer lives. */
typedef struct moiety_problem {
  size_t struct_size;
  moiety_device device;
  const moiety_config* config;
  const moiety_weights* weights;
  int32_t threads;
  int32_t hooked; /* calls will carry hooks */
} moiety_problem;

typedef struct moiety_call {
  size_t struct_size;
  const moiety_batch* batch;
  void* workspace;
  size_t workspace_bytes;
  moiety_stream stream;
  /* Call those that are not null, with `hook_user`: for the routed experts, then for the shared one. If one fails,
   * return its status. */
  moiety_hook after_gate_up;
  moiety_hook after_down;
  void* hook_user;
} moiety_call;

/** Only `name` and `run` are required. Without `prepare`, `runner` is `user`. */
typedef struct moiety_backend {
  size_t struct_size;
  const char* name;
  void* user;
  /** The reason why it cannot run `problem`, or null if it can. */
  const char* (*why_not)(void* user, const moiety_problem* problem);
  moiety_status (*prepare)(void* user, const moiety_problem* problem, void** runner);
  size_t (*workspace_bytes)(void* runner, int64_t tokens);
  /** Threads may call it at once. */
  moiety_status (*run)(void* runner, const moiety_call* call);
  moiety_status (*weights_changed)(void* runner, moiety_stream stream);
  size_t (*copied_bytes)(void* runner);
  void (*release)(void* runner);
} moiety_backend;
void moiety_backend_init(moiety_backend* backend, size_t struct_size);

/** Lets moiety_options' `backend` name it. The struct and the name are copied. */
moiety_status moiety_register_backend(const moiety_backend* backend);

#ifdef __cplusplus
}
#endif

#endif
