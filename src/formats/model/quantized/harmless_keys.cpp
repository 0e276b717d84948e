#include "formats/model/quantized/harmless_keys.hpp"

#include <algorithm>

namespace moiety::formats {
namespace {

constexpr std::string_view kHarmlessKeys[] = {
    // Who wrote it.
    "quant_method", "method", "provider", "producer", "autoround_version", "transformers_version",
    "quantization_status", "global_compression_ratio", "model_name_or_path", "model_file_base_name",
    "is_checkpoint_fp8_serialized", "quant_library",
    // Which modules are quantised. Their own tensors show that.
    "ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert", "modules_to_convert",
    "modules_in_block_to_quantize", "block_name_to_quantize", "module_name_preceding_first_block",
    "to_quant_block_names", "quant_block_list", "supported_types", "regex_config", "lm_head", "targets",
    "packed_modules_mapping",
    // Activations and the cache of keys and values, which stay in 16 bits here.
    "activation_scheme", "input_activations", "output_activations", "attention_input_activations", "act_bits",
    "act_data_type", "act_dynamic", "act_group_size", "act_sym", "act_per_tensor", "kv_cache_scheme",
    "kv_cache_quant_algo", "kv_cache_quantized_layers", "kv_cache_schema_version", "kv_cache_deployment_supported",
    "static_kv_dtype", "static_kv_granularity", "static_attention_dtype", "static_attention_granularity",
    // How the codes and scales were found: by AutoGPTQ, GPTQModel, Optimum and llm-compressor.
    "damp_percent", "damp_auto_increment", "true_sequential", "static_groups", "act_group_aware", "hyb_act", "mse",
    "v2", "v2_alpha", "dataset", "tokenizer", "batch_size", "model_seqlen", "pad_token_id", "cache_block_outputs",
    "observer", "observer_kwargs", "pack_impl",
    // The same, by AutoRound.
    "amp", "data_type", "scale_dtype", "iters", "lr", "minmax_lr", "nsamples", "n_samples", "seqlen", "train_bs",
    "gradient_accumulate_steps", "enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input",
    "use_quant_input", "enable_full_range", "low_gpu_mem_usage",
    // Which kernels another engine should run.
    "backend", "use_exllama", "disable_exllama", "exllama_config", "use_cuda_fp16", "max_input_length", "do_fuse",
    "fuse_max_seq_len", "modules_to_fuse", "dequantize", "run_compressed", "use_optimized_inference"};

}  // namespace

bool is_harmless_key(std::string_view key) { return std::ranges::count(kHarmlessKeys, key) > 0; }

}  // namespace moiety::formats
