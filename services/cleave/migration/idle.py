"""The flags of vLLM and FastDeploy that change no result, and have no effect here."""

from cleave.migration.rules import flags, idle

GRAMMARS = "structured outputs are always on, with bounded whitespace."
PRECISION = "each backend has one precision for sums, and KV is float16."
FILES = "the weights are read from Hugging Face's safetensors."

IDLE = {
    **flags(idle("a repository's code is never run."), switches="trust_remote_code", values="code_revision"),
    **flags(
        idle("this is always on."),
        switches="""enable_auto_tool_choice enable_reasoning enable_chunked_prefill enable_mm enable_output_caching
        enable_prompt_tokens_details enable_request_id_headers enable_tokenizer_info_endpoint use_v2_block_manager
        enable_server_load_tracking enable_fault_tolerance interleave_mm_strings""",
        values="fault_tolerance_config",
    ),
    **flags(
        idle("Cleave has kernels of its own, and always uses CUDA graphs on a GPU."),
        switches="""enforce_eager use_cudagraph enable_static_graph_inference disable_custom_all_reduce
        enable_custom_all_reduce disable_cascade_attn enable_flashinfer_autotune enable_flashinfer_allreduce_fusion
        fully_sharded_loras specialize_active_lora disable_sliding_window monokernel enable_cumem_allocator
        enable_flash_late_interaction use_replayssm jit_monitor_verbose enable_batch_sharded_sampling""",
        values="""compilation_config optimization_level graph_optimization_config max_capture_batch_size use_warmup
        max_seq_len_to_capture max_cudagraph_capture_size attention_backend attention_config moe_backend kernel_config
        linear_backend gdn_prefill_backend mm_encoder_attn_backend mm_encoder_tp_mode model_impl performance_mode
        additional_config lora_extra_vocab_size ir_op_priority jit_monitor_mode kda_decode_backend kda_prefill_backend
        mamba_backend mamba_prefill_backend mamba_ssu_algorithm replayssm_buffer_len sparse_indexer_topk_backend
        lora_split_k_reduction engram_config""",
        lists="cudagraph_capture_sizes cuda_graph_sizes",
    ),
    **flags(
        idle(PRECISION),
        switches="""lm_head_fp32 moe_gate_fp32 calculate_kv_scales use_fp64_gumbel
        enable_mamba_cache_stochastic_rounding mm_encoder_fp8_scale_save_every_wrap""",
        values="""lora_dtype mamba_cache_dtype mamba_ssm_cache_dtype mamba_cache_philox_rounds mm_encoder_attn_dtype
        mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin""",
        lists="kv_cache_dtype_skip_layers",
    ),
    **flags(
        idle("a step is bounded by --max-num-seqs and --max-num-batched-tokens alone, and requests have `priority`."),
        switches="""async_scheduling enable_overlap_schedule disable_async_output_proc disable_chunked_mm_input
        multi_step_stream_outputs enable_prefill_hold long_prefill_token_threshold_adaptive
        scheduler_reserve_full_isl""",
        values="""max_num_partial_prefills max_long_partial_prefills long_prefill_token_threshold scheduling_policy
        num_scheduler_steps scheduler_delay_factor preemption_mode stream_interval num_lookahead_slots
        async_scheduling_depth cache_aware_admission_threshold cache_aware_admission_window max_num_active_seqs
        max_num_scheduled_tokens prefill_hold_max_wait prefill_hold_ttft_weight prefill_schedule_interval watermark""",
    ),
    **flags(
        idle("KV is paged on demand; see --kv-cache-memory-bytes, and --kv-host-bytes and --kv-disk-dir below it."),
        switches="""disable_hybrid_kv_cache_manager enable_extensible_kv_cache enable_mamba_shared_prefix_checkpoint
        kv_sharing_fast_prefill swa_bounded_replay""",
        values="""num_gpu_blocks_override swap_space static_decode_blocks prealloc_dec_block_slot_num_threshold
        prefix_caching_hash_algo kv_offloading_backend kvcache_storage_backend write_policy mamba_cache_mode
        mamba_block_size prefix_cache_retention_interval prefix_match_unit max_async_kv_loads_per_step
        max_num_inflight_kv_loads""",
    ),
    **flags(
        idle("the weights stay where they are loaded."),
        switches="""enable_sleep_mode dynamic_load_weight sleep_mode_offload_cudagraph enable_nccl_comm_suspend
        checkpoint_prepare_on_startup shutdown_comm_group_if_worker_idle""",
        values="""cpu_offload_gb load_strategy offload_backend offload_group_size offload_num_in_group
        offload_prefetch_step sleep_mode_backend weight_transfer_config rsync_config""",
        lists="cpu_offload_params offload_params sleep_preserve_parameter_names",
    ),
    **flags(
        idle(FILES),
        switches="""use_tqdm_on_load shuffle_safetensors_files release_weight_page_cache enable_ep_weight_filter
        allow_deprecated_quantization""",
        values="""load_choices safetensors_load_strategy model_loader_extra_config max_parallel_loading_workers
        pt_load_map_location safetensors_prefetch_block_size safetensors_prefetch_num_threads model_share_config""",
        lists="ignore_patterns",
    ),
    **flags(
        idle("Cleave's processes find each other through Redis, on free ports."),
        switches="""skip_port_check disable_frontend_multiprocessing data_parallel_external_lb data_parallel_hybrid_lb
        data_parallel_multi_port_external_lb disable_nccl_for_dp_synchronization""",
        values="""engine_worker_queue_port cache_queue_port pd_comm_port rdma_comm_ports innode_prefill_ports
        controller_port master_port data_parallel_rpc_port data_parallel_address router scheduler_name scheduler_host
        scheduler_port scheduler_db scheduler_password scheduler_topic scheduler_ttl scheduler_max_size
        scheduler_min_load_score scheduler_load_shards_num scheduler_sync_period scheduler_expire_period
        scheduler_release_load_expire_period scheduler_reader_parallel scheduler_writer_parallel
        scheduler_reader_batch_size scheduler_writer_batch_size data_parallel_supervisor_port
        data_parallel_coordinator_startup_timeout_seconds dp_supervisor_probe_failure_threshold
        dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s dp_sync_interval local_data_parallel_id""",
    ),
    **flags(
        idle(
            "`cleave serve` runs prefill and decode, and `cleave prefill` or `cleave decode` one; see --kv-transport."
        ),
        values="""splitwise_role cache_transfer_protocol kv_transfer_config kv_events_config ec_transfer_config
        ec_events_config""",
    ),
    **flags(
        idle("a worker is split by --tensor-parallel-size and --enable-expert-parallel alone, on one host."),
        switches="""enable_eplb enable_dbo enable_chunked_moe use_internode_ll_two_stage disable_sequence_parallel_moe
        ray_workers_use_nsight worker_use_ray numa_bind enable_elastic_ep enable_hc_sp dcp_q_replicate""",
        values="""pipeline_parallel_size decode_context_parallel_size prefill_context_parallel_size all2all_backend
        distributed_executor_backend data_parallel_backend data_parallel_size_local eplb_config chunked_moe_size
        expert_placement_strategy master_addr elastic_ep_max_dp_size cp_kv_cache_interleave_size
        dcp_kv_cache_interleave_size dcp_comm_backend dbo_decode_token_threshold dbo_prefill_token_threshold
        dbo_schedule ubatch_size pp_microbatch_min_tokens""",
        lists="numa_bind_cpus numa_bind_nodes",
    ),
    **flags(
        idle("one gateway serves a host; see --preprocessors, --max-connections and --max-queued-requests."),
        values="""workers api_server_count max_concurrency tokenizer_pool_size renderer_num_workers timeout
        h11_max_incomplete_event_size h11_max_header_count max_num_queued_tokens max_tokenize_tokens
        endpoint_plugin_stop_timeout""",
    ),
    **flags(
        idle("prompts and replies are never logged; see --log-level and --log-format."),
        switches="""disable_log_requests enable_log_requests disable_log_stats disable_uvicorn_access_log
        enable_log_outputs enable_log_deltas log_error_stack aggregate_engine_logging enable_mfu_metrics
        enable_logging_iteration_details""",
        values="""uvicorn_log_level max_log_len log_config_file disable_access_log_for_endpoints
        show_hidden_metrics_for_version logging_config""",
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
        idle(GRAMMARS),
        switches="""guided_decoding_disable_any_whitespace guided_decoding_disable_fallback
        guided_decoding_disable_additional_properties""",
        values="guided_decoding_backend",
    ),
    **flags(
        idle("draft tokens come from prompt lookup (--speculative-tokens), and the output is the same."),
        values="speculative_model ngram_prompt_lookup_max ngram_prompt_lookup_min spec_method spec_model",
    ),
    **flags(
        idle("images need no cache or profiling of their own: the prefix cache has their KV."),
        switches="disable_mm_preprocessor_cache skip_mm_profiling enable_shm_tensor_arena mm_device_do_normalize",
        values="""mm_processor_cache_gb mm_processor_cache_type max_encoder_cache max_processor_cache encoder_cache_size
        ec_manager_config mm_hasher_algorithm mm_ipc_gpu_memory_gb mm_processor_device mm_shm_cache_buffer_name
        mm_shm_cache_max_object_size_mb mm_tensor_ipc""",
    ),
    **flags(idle("a file: URL is always refused; send a data: URL."), values="allowed_local_media_path"),
    **flags(
        idle("a request that brings a template or embeddings of its own is refused."),
        switches="trust_request_chat_template enable_prompt_embeds enable_mm_embeds",
    ),
    **flags(idle("the template itself shows which form it reads."), values="chat_template_content_format"),
    **flags(
        idle("--step-timeout ends a worker that hangs."),
        values="all2all_timeout_seconds distributed_timeout_seconds cpu_distributed_timeout_seconds watchdog_config",
    ),
    **flags(
        idle("the metrics are always the same, and --otlp-traces-endpoint gets traces."),
        switches="cudagraph_metrics kv_cache_metrics enable_layerwise_nvtx_tracing",
        values="custom_histogram_buckets kv_cache_metrics_sample profiler_config",
    ),
    **flags(
        idle("an adapter's own files say what it changes, and one that cannot be applied is refused."),
        switches="""enable_lora_embedding_modules enable_mixed_moe_lora_format enable_moe_shared_loras
        enable_tower_connector_lora""",
        values="max_expert_lora_rank max_lora_cls_labels",
    ),
    **flags(
        idle("there is no such route or request field."),
        switches="""enable_scale_out enable_trace_replay enable_prompt_token_ids trust_request_mm_kwargs
        cohere_is_reasoning_model""",
        values="cohere_format mm_tensor_refs_config",
    ),
    **flags(idle("`system_fingerprint` is always that of the worker."), values="fingerprint_mode fingerprint_value"),
    **flags(idle("no VLLM_ variable is read."), switches="fail_on_environ_validation"),
    **flags(idle("a stream has only its own events."), values="sse_keep_alive_interval"),
}
