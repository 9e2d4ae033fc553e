"""The flags that vLLM or FastDeploy has and Cleave has not."""

from collections.abc import Mapping
from typing import Any

from cleave.migration.idle import GRAMMARS, IDLE
from cleave.migration.refusals import REFUSED
from cleave.migration.rules import Meaning, Rule, becomes, flags, json_object, number, truth, word

SHORT = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "dpl": "data_parallel_size_local",
    "dpa": "data_parallel_address",
    "dpp": "data_parallel_rpc_port",
    "dpb": "data_parallel_backend",
    "dpn": "data_parallel_rank",
    "dpr": "data_parallel_start_rank",
    "dph": "data_parallel_hybrid_lb",
    "dpe": "data_parallel_external_lb",
    "dpm": "data_parallel_multi_port_external_lb",
    "n": "nnodes",
    "r": "node_rank",
    "dc": "diffusion_config",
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


def _structured_outputs(value: Any, _: Mapping[str, Any]) -> Meaning:
    parser = json_object(value).get("reasoning_parser")
    return Meaning({"reasoning_parser": parser}) if parser else Meaning(idle=GRAMMARS)


def _reasoning(value: Any, _: Mapping[str, Any]) -> Meaning:
    config = json_object(value)
    markers = config.get("reasoning_start_str") or "<think>", config.get("reasoning_end_str") or "</think>"
    if markers != ("<think>", "</think>"):
        raise ValueError("the chat format has the markers, and a request's `think_stop_sentence` the words before them")
    parser = config.get("reasoning_parser")
    return Meaning({"reasoning_parser": parser}) if parser else Meaning(idle="a request's budget always works.")


def _positive(value: Any) -> Any:
    return value if number(value) > 0 else None


_RENAMED = {
    **flags(_replicas, values="data_parallel_size"),
    **flags(_speculation, values="speculative_config"),
    **flags(becomes("speculative_tokens"), values="num_speculative_tokens spec_tokens"),
    **flags(becomes("gpu_memory_utilization"), values="device_memory_utilization"),
    **flags(_reasoning, values="reasoning_config"),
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

FOREIGN = _RENAMED | IDLE | REFUSED
