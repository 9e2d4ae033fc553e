"""The flags that vLLM or FastDeploy has and Cleave has not."""

from collections.abc import Mapping
from typing import Any

from cleave.migration.rules import Meaning, Rule, becomes, flags, idle, json_object, number, refused, truth, word

SHORT = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "dpl": "data_parallel_size_local",
    "dpa": "data_parallel_address",
    "dpp": "data_parallel_rpc_port",
    "dpb": "data_parallel_backend",
    "dcp": "decode_context_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "ep": "enable_expert_parallel",
    "asc": "api_server_count",
    "q": "quantization",
    "sc": "speculative_config",
    "cc": "compilation_config",
    "ac": "attention_config",
    "O": "optimization_level",
}


def _same_as(setting: str, default: str | None = None) -> Rule:
    def rule(value: Any, given: Mapping[str, Any]) -> Meaning:
        if str(value).rstrip("/") != str(given.get(setting) or default).rstrip("/"):
            raise ValueError("all of a model's files come from one place: put them together in a folder")
        return Meaning(idle="these are the model's own files.")

    return rule


def _override(field: str, convert: Any) -> Rule:
    return lambda value, _: Meaning({"hf_overrides": {field: convert(value)}})


def _speculation(value: Any, _: Mapping[str, Any]) -> Meaning:
    config = json_object(value)
    if word(config.get("method", config.get("model"))).strip("[]") == "ngram" and "num_speculative_tokens" in config:
        return Meaning({"speculative_tokens": config["num_speculative_tokens"]})
    return Meaning(idle="draft tokens come from prompt lookup (--speculative-tokens), and the output is the same.")


def _replicas(value: Any, given: Mapping[str, Any]) -> Meaning:
    return Meaning(idle="--decode counts the workers.") if "decode" in given else Meaning({"decode": value})


def _text_only(value: Any, _: Mapping[str, Any]) -> Meaning:
    return Meaning({"limit_mm_per_prompt": {"image": 0, "video": 0}} if truth(value) else {})


def _unless_set(keys: str, refusal: str, otherwise: str) -> Rule:
    """For a JSON object of which only these keys change results."""

    def rule(value: Any, _: Mapping[str, Any]) -> Meaning:
        if asked := [key for key in keys.split() if json_object(value).get(key)]:
            raise ValueError(f"{asked[0]}: {refusal}")
        return Meaning(idle=otherwise)

    return rule


def _structured_outputs(value: Any, _: Mapping[str, Any]) -> Meaning:
    parser = json_object(value).get("reasoning_parser")
    return Meaning({"reasoning_parser": parser}) if parser else Meaning(idle=_GRAMMARS)


def _positive(value: Any) -> Any:
    return value if number(value) > 0 else None


_GRAMMARS = "structured outputs are always on, with bounded whitespace."
_PRECISION = "each backend has one precision for sums, and KV is float16."
_FILES = "the weights are read from Hugging Face's safetensors."

_RENAMED = {
    **flags(_replicas, values="data_parallel_size"),
    **flags(_speculation, values="speculative_config"),
    **flags(becomes("speculative_tokens"), values="num_speculative_tokens"),
    **flags(_override("rope_scaling", json_object), values="rope_scaling"),
    **flags(_override("rope_theta", number), values="rope_theta"),
    **flags(_text_only, switches="language_model_only"),
    **flags(_structured_outputs, values="structured_outputs_config"),
    **flags(becomes("gpu_ids"), lists="device_ids"),
    **flags(becomes("kv_host_bytes", lambda size: f"{number(size):f}GiB"), values="kv_offloading_size"),
    **flags(becomes("max_queued_requests"), values="max_num_queued_reqs"),
    **flags(becomes("queue_timeout", _positive), values="max_waiting_time"),
    **flags(becomes("grace_period", _positive), values="timeout_graceful_shutdown shutdown_timeout"),
}

_IDLE = {
    **flags(idle("a repository's code is never run."), switches="trust_remote_code", values="code_revision"),
    **flags(
        idle("this is always on."),
        switches="""enable_auto_tool_choice enable_reasoning enable_chunked_prefill enable_mm enable_output_caching
        enable_prompt_tokens_details enable_request_id_headers enable_tokenizer_info_endpoint use_v2_block_manager
        enable_server_load_tracking""",
    ),
    **flags(
        idle("Cleave has kernels of its own, and always uses CUDA graphs on a GPU."),
        switches="""enforce_eager use_cudagraph enable_static_graph_inference disable_custom_all_reduce
        enable_custom_all_reduce disable_cascade_attn enable_flashinfer_autotune enable_flashinfer_allreduce_fusion
        fully_sharded_loras specialize_active_lora disable_sliding_window""",
        values="""compilation_config optimization_level graph_optimization_config max_capture_batch_size use_warmup
        max_seq_len_to_capture max_cudagraph_capture_size attention_backend attention_config moe_backend kernel_config
        linear_backend gdn_prefill_backend mm_encoder_attn_backend mm_encoder_tp_mode model_impl performance_mode
        additional_config lora_extra_vocab_size""",
        lists="cudagraph_capture_sizes cuda_graph_sizes",
    ),
    **flags(
        idle(_PRECISION),
        switches="lm_head_fp32 moe_gate_fp32 calculate_kv_scales use_fp64_gumbel",
        values="lora_dtype mamba_cache_dtype mamba_ssm_cache_dtype",
    ),
    **flags(
        idle("a step is bounded by --max-num-seqs and --max-num-batched-tokens alone, and requests have `priority`."),
        switches="""async_scheduling enable_overlap_schedule disable_async_output_proc disable_chunked_mm_input
        multi_step_stream_outputs""",
        values="""max_num_partial_prefills max_long_partial_prefills long_prefill_token_threshold scheduling_policy
        num_scheduler_steps scheduler_delay_factor preemption_mode stream_interval num_lookahead_slots""",
    ),
    **flags(
        idle("KV is paged on demand; see --kv-cache-memory-bytes, and --kv-host-bytes and --kv-disk-dir below it."),
        switches="disable_hybrid_kv_cache_manager",
        values="""num_gpu_blocks_override swap_space static_decode_blocks prealloc_dec_block_slot_num_threshold
        prefix_caching_hash_algo kv_offloading_backend kvcache_storage_backend write_policy mamba_cache_mode""",
    ),
    **flags(
        idle("the weights stay where they are loaded."),
        switches="enable_sleep_mode dynamic_load_weight",
        values="cpu_offload_gb load_strategy",
    ),
    **flags(
        idle(_FILES),
        switches="use_tqdm_on_load",
        values="""load_choices safetensors_load_strategy model_loader_extra_config max_parallel_loading_workers""",
        lists="ignore_patterns",
    ),
    **flags(
        idle("Cleave's processes find each other through Redis, on free ports."),
        switches="skip_port_check disable_frontend_multiprocessing",
        values="""engine_worker_queue_port cache_queue_port pd_comm_port rdma_comm_ports innode_prefill_ports
        controller_port master_port data_parallel_rpc_port data_parallel_address router scheduler_name scheduler_host
        scheduler_port scheduler_db scheduler_password scheduler_topic scheduler_ttl scheduler_max_size
        scheduler_min_load_score scheduler_load_shards_num scheduler_sync_period scheduler_expire_period
        scheduler_release_load_expire_period scheduler_reader_parallel scheduler_writer_parallel
        scheduler_reader_batch_size scheduler_writer_batch_size""",
    ),
    **flags(
        idle(
            "`cleave serve` runs prefill and decode, and `cleave prefill` or `cleave decode` one; see --kv-transport."
        ),
        values="splitwise_role cache_transfer_protocol kv_transfer_config kv_events_config",
    ),
    **flags(
        idle("a worker is split by --tensor-parallel-size and --enable-expert-parallel alone, on one host."),
        switches="""enable_eplb enable_dbo enable_chunked_moe use_internode_ll_two_stage disable_sequence_parallel_moe
        ray_workers_use_nsight worker_use_ray numa_bind""",
        values="""pipeline_parallel_size decode_context_parallel_size prefill_context_parallel_size all2all_backend
        distributed_executor_backend data_parallel_backend data_parallel_size_local eplb_config chunked_moe_size
        expert_placement_strategy master_addr""",
    ),
    **flags(
        idle("one gateway serves a host; see --preprocessors, --max-connections and --max-queued-requests."),
        values="""workers api_server_count max_concurrency tokenizer_pool_size renderer_num_workers timeout
        h11_max_incomplete_event_size h11_max_header_count""",
    ),
    **flags(
        idle("prompts and replies are never logged; see --log-level and --log-format."),
        switches="""disable_log_requests enable_log_requests disable_log_stats disable_uvicorn_access_log
        enable_log_outputs enable_log_deltas log_error_stack aggregate_engine_logging enable_mfu_metrics""",
        values="""uvicorn_log_level max_log_len log_config_file disable_access_log_for_endpoints
        show_hidden_metrics_for_version""",
        lists="collect_detailed_traces",
    ),
    **flags(
        idle("--allowed-origins alone decides which pages may call the API."),
        switches="allow_credentials",
        values="allowed_methods allowed_headers",
    ),
    **flags(idle("the page and /openapi.json are always served."), switches="disable_fastapi_docs enable_offline_docs"),
    **flags(idle("the routes begin at /, so a proxy must take its prefix off."), values="root_path"),
    **flags(idle("the certificate is read once, and no client is asked for one."), switches="enable_ssl_refresh"),
    **flags(idle("no client is asked for a certificate."), values="ssl_ca_certs"),
    **flags(
        idle(_GRAMMARS),
        switches="""guided_decoding_disable_any_whitespace guided_decoding_disable_fallback
        guided_decoding_disable_additional_properties""",
        values="guided_decoding_backend",
    ),
    **flags(
        idle("draft tokens come from prompt lookup (--speculative-tokens), and the output is the same."),
        values="speculative_model ngram_prompt_lookup_max ngram_prompt_lookup_min",
    ),
    **flags(
        idle("images need no cache or profiling of their own: the prefix cache has their KV."),
        switches="disable_mm_preprocessor_cache skip_mm_profiling",
        values="mm_processor_cache_gb mm_processor_cache_type max_encoder_cache max_processor_cache",
    ),
    **flags(idle("a file: URL is always refused; send a data: URL."), values="allowed_local_media_path"),
    **flags(
        idle("a request that brings a template or embeddings of its own is refused."),
        switches="trust_request_chat_template enable_prompt_embeds enable_mm_embeds",
    ),
    **flags(idle("the template itself shows which form it reads."), values="chat_template_content_format"),
}

_REFUSED = {
    **flags(
        refused("this is no type of weights", "auto half float16 bfloat16 float float32 fp16 bf16 fp32", _PRECISION),
        values="dtype",
    ),
    **flags(refused("KV is always float16", "auto float16 bfloat16", _PRECISION), values="kv_cache_dtype"),
    **flags(
        refused(
            "only Hugging Face's layout, with safetensors, is read",
            "auto hf slow safetensors fastsafetensors runai_streamer instanttensor config.json",
            _FILES,
        ),
        values="load_format config_format tokenizer_mode model_config_name",
    ),
    **flags(_same_as("model"), values="tokenizer hf_config_path"),
    **flags(_same_as("revision", "main"), values="tokenizer_revision"),
    **flags(
        refused(
            "a model generates, embeds, scores or classifies",
            "auto generate pooling embed embedding score classify",
            "the model's files say what it does, and a model that generates embeds too.",
        ),
        values="task runner convert",
    ),
    **flags(
        refused("the model's files set the pooling, and a request's `pooling` and `normalize` change it"),
        values="pooler_config override_pooler_config",
    ),
    **flags(refused("give an unquantized checkpoint, with wint8, wint4 or neither"), values="quantization_config"),
    **flags(refused("attention is never sparse"), values="plas_attention_config moba_attention_config"),
    **flags(refused("a reply never stops by its tokens' probability"), switches="enable_early_stop"),
    **flags(
        _unless_set("enable_early_stop", "a reply never stops by its tokens' probability", "it stops nothing early."),
        values="early_stop_config",
    ),
    **flags(
        refused("no plugin is loaded, but for --logits-processors"),
        values="""tool_parser_plugin reasoning_parser_plugin io_processor_plugin worker_cls worker_extension_cls
        scheduler_cls middleware tool_server""",
    ),
    **flags(refused("the model's own tokenizer is always used"), switches="skip_tokenizer_init tokens_only"),
    **flags(refused("give the service that draws images as --image-decoder-url"), values="tokenizer_base_url"),
    **flags(refused("a reply's role is always assistant", "assistant"), values="response_role"),
    **flags(
        refused("a request asks for this, by `return_token_ids`"),
        switches="return_tokens_as_token_ids",
    ),
    **flags(refused("a request asks for this, by `stream_options`"), switches="enable_force_include_usage"),
    **flags(refused("leave `tools` out of such requests"), switches="exclude_tools_when_tool_choice_none"),
    **flags(refused("give a video's frames in --mm-processor-kwargs"), values="media_io_kwargs video_pruning_rate"),
    **flags(refused("replies have no such field"), switches="enable_return_routed_experts enable_entropy"),
    **flags(refused("the API listens on --host and --port only"), values="uds"),
    **flags(refused("this is not checked: put a proxy in front that does"), values="ssl_cert_reqs ssl_ciphers"),
    **flags(
        refused("a worker's ranks are on one host; run `cleave prefill` and `cleave decode` on others", "1"),
        values="nnodes",
    ),
    **flags(
        refused("a worker's ranks are on one host; run `cleave prefill` and `cleave decode` on others"),
        switches="headless",
        values="ips node_rank data_parallel_rank data_parallel_start_rank",
    ),
}

FOREIGN = _RENAMED | _IDLE | _REFUSED
