"""The flags of vLLM and FastDeploy that would change results, and are refused unless they ask for nothing new."""

from collections.abc import Mapping
from typing import Any

from cleave.migration.idle import FILES, PRECISION
from cleave.migration.rules import Meaning, Rule, flags, json_object, refused


def _same_as(setting: str, default: str | None = None) -> Rule:
    def rule(value: Any, given: Mapping[str, Any]) -> Meaning:
        if str(value).rstrip("/") != str(given.get(setting) or default).rstrip("/"):
            raise ValueError("all of a model's files come from one place: put them together in a folder")
        return Meaning(idle="these are the model's own files.")

    return rule


def _unless_set(keys: str, refusal: str, otherwise: str) -> Rule:
    """For a JSON object of which only these keys change results."""

    def rule(value: Any, _: Mapping[str, Any]) -> Meaning:
        if asked := [key for key in keys.split() if json_object(value).get(key)]:
            raise ValueError(f"{asked[0]}: {refusal}")
        return Meaning(idle=otherwise)

    return rule


REFUSED = {
    **flags(
        refused("this is no type of weights", "auto half float16 bfloat16 float float32 fp16 bf16 fp32", PRECISION),
        values="dtype",
    ),
    **flags(refused("KV is always float16", "auto float16 bfloat16", PRECISION), values="kv_cache_dtype"),
    **flags(
        refused(
            "only Hugging Face's layout, with safetensors, is read",
            "auto hf slow safetensors fastsafetensors runai_streamer instanttensor config.json",
            FILES,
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
        scheduler_cls middleware tool_server model_class_overrides""",
    ),
    **flags(refused("the model's own tokenizer is always used"), switches="skip_tokenizer_init tokens_only"),
    **flags(refused("give the service that draws images as --image-decoder-url"), values="tokenizer_base_url"),
    **flags(refused("a reply's role is always assistant", "assistant"), values="response_role"),
    **flags(refused("a request asks for this, by `return_token_ids`"), switches="return_tokens_as_token_ids"),
    **flags(refused("a request asks for this, by `stream_options`"), switches="enable_force_include_usage"),
    **flags(refused("leave `tools` out of such requests"), switches="exclude_tools_when_tool_choice_none"),
    **flags(
        refused("give a video's frames in --mm-processor-kwargs"),
        values="media_io_kwargs video_pruning_rate video_pruning_method",
    ),
    **flags(
        refused("replies have no such field"),
        switches="""enable_return_routed_experts enable_entropy return_sampling_mask enable_keep_sampling_mask
        enable_per_request_metrics""",
        values="aux_output_config routing_replay_config per_request_spec_decode_metrics",
    ),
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
    **flags(refused("a request asks for this, by `bad_words_token_ids`"), lists="masked_token_ids"),
    **flags(refused("a request asks for this, by its tools' `strict`", "auto"), values="tool_strict_level"),
    **flags(
        refused("a request asks for this, by `reasoning_effort`", "auto"),
        values="reasoning_effort_map anthropic_disabled_thinking_effort",
    ),
    **flags(refused("give the template as --chat-template"), values="chat_template_config"),
    **flags(
        refused("a request names its adapter, and all of it is applied"),
        values="default_mm_loras",
        lists="lora_target_modules",
    ),
    **flags(refused("tokens are sampled one by one, with no watermark"), values="watermark_config diffusion_config"),
    **flags(refused("a prefill worker runs the whole model"), switches="mm_encoder_only"),
    **flags(refused("the gRPC API is Cleave's own, on --grpc-port"), switches="grpc"),
}
