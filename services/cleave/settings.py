"""Every setting, declared once: its flag, its CLEAVE_* variable and its reference entry come from here."""

import json
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, model_validator
from pydantic.fields import FieldInfo

from cleave.errors import StartupError

WORKERS = ("prefill", "decode")
MODEL_SERVICES = ("preprocessor", "postprocessor", *WORKERS)
NO_NAME = ("", "null", "default")  # what FastDeploy's clients send in place of a model's name
SERVICES = ("gateway", *MODEL_SERVICES)
# The fields' own defaults suit CPUs. A GPU needs more rows in a step to be kept busy, and hardly notices a few more.
# Its steps are short, while a few cores may rightly spend many minutes on a long chunk or a large image.
GPU_DEFAULTS = {"max_num_seqs": 256, "max_num_batched_tokens": 4096, "local_prefill_tokens": 128, "step_timeout": 300}


@dataclass(frozen=True)
class Flag:
    """What a setting means, and the services that read it. `cleave serve` takes them all."""

    help: str
    roles: tuple[str, ...] = ()
    only_on: Literal["cpu", "gpu"] | None = None  # on the other device it has no effect
    ignored: str = ""  # why it has none on any


def declared(field: FieldInfo) -> Flag:
    return next(note for note in field.metadata if isinstance(note, Flag))


_all = partial(Flag, roles=SERVICES)
_model = partial(Flag, roles=MODEL_SERVICES)
_workers = partial(Flag, roles=WORKERS)
_decode = partial(Flag, roles=("decode",))
_preprocessor = partial(Flag, roles=("preprocessor",))
_gateway = partial(Flag, roles=("gateway",))


def _ignored(reason: str) -> Flag:
    return Flag(f"No effect: {reason}", WORKERS, ignored=reason)


def _origin(text: str) -> str:
    """As a browser writes it."""
    origin = text.strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", origin, re.ASCII):
        raise ValueError(f"{text!r} is not * or an origin, such as https://app.example:3000")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _host(text: str) -> str:
    if not (found := re.fullmatch(r"(\*|(?:\*\.)?[\w.-]+|\[[\da-f:.]+\])(:\d+)?", text.strip().lower(), re.ASCII)):
        raise ValueError(f"{text!r} is not * or a host name, such as llm.example or *.example")
    return found[1].removesuffix(".")


def _json_object(value: Any) -> Any:
    text = json.dumps(value, default=str) if isinstance(value, dict) else value
    if isinstance(text, str) and not isinstance(json.loads(text), dict):
        raise ValueError("this is not a JSON object")
    return text


def _as_json(value: Any) -> Any:
    """A config file may give an object where a flag gives its JSON."""
    return json.dumps(value) if isinstance(value, dict) else value


JsonText = Annotated[str | None, BeforeValidator(_json_object)]
Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Timeout = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def _with_underscores(schema: dict[str, Any]) -> None:
    schema["enum"] += [name.replace("-", "_") for name in schema["enum"] if "-" in name]


Port = Annotated[int, Field(ge=0, le=65535)]
Fraction = Annotated[float, Field(gt=0, le=1)]
# Other servers write these names with underscores.
_HYPHENS = BeforeValidator(lambda name: name.lower().replace("_", "-") if isinstance(name, str) else name)
_EITHER = Field(json_schema_extra=_with_underscores)
ReasoningParser = Annotated[
    Literal[
        "auto", "none", "think", "qwen3", "deepseek-r1", "deepseek-v3", "smollm3", "glm45", "glm47", "kimi-k2",
        "ernie-45-vl", "ernie-45-vl-thinking", "ernie-x1", "ernie45", "granite", "mistral", "gemma4", "harmony",
        "openai-gptoss",
    ],
    _HYPHENS,
    _EITHER,
]  # fmt: skip
ToolParser = Annotated[
    Literal[
        "auto", "none", "hermes", "qwen", "smollm3", "granite4", "ernie", "ernie45", "ernie-x1", "ernie-45-vl-thinking",
        "llama3-json", "llama4-json", "granite", "qwen3-coder", "qwen3-xml", "glm45", "glm47", "deepseek-v3",
        "deepseek-v31", "kimi-k2", "mistral", "gemma4", "harmony", "openai",
    ],
    _HYPHENS,
    _EITHER,
]  # fmt: skip


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())

    # The model
    model: Annotated[str, _model("A Hugging Face model id, or a folder of safetensors.")] = ""
    revision: Annotated[str | None, _model("The branch, tag or commit of a hub model.")] = None
    hf_overrides: Annotated[
        str | None, BeforeValidator(_json_object), _model("A JSON object whose fields replace those of config.json.")
    ] = None
    download_dir: Annotated[Path | None, _model("Where hub models are kept. Default: Hugging Face's cache.")] = None
    hf_token: Annotated[str | None, _model("The token for a private or gated hub model. Default: HF_TOKEN.")] = None
    served_model_name: Annotated[
        tuple[str, ...], _model("A name that requests call the model by; repeatable. Default: --model.")
    ] = ()
    deployment: Annotated[
        str, _model("Keeps one model's services apart from those of others, even with the same weights.")
    ] = ""
    max_model_len: Annotated[
        Positive | None, _model("The most tokens in a prompt and its reply. Default: the model's context.")
    ] = None
    chat_template: Annotated[str | None, _preprocessor("A Jinja chat template, or its file.")] = None
    default_chat_template_kwargs: Annotated[
        JsonText, _preprocessor("A JSON object of the template's variables, under a request's own.")
    ] = None
    generation_config: Annotated[
        Literal["auto", "vllm"], _preprocessor("Sampling defaults: auto takes the publisher's, and vllm neutral ones.")
    ] = "auto"
    override_generation_config: Annotated[
        JsonText, _preprocessor("A JSON object of sampling defaults over those. max_new_tokens caps every reply.")
    ] = None
    seed: Annotated[
        int | None, _gateway("Requests with no seed get theirs from this one, in their order. Default: random.")
    ] = None
    reasoning_parser: Annotated[ReasoningParser, _preprocessor("How the model marks its reasoning.")] = "auto"
    tool_call_parser: Annotated[ToolParser, _preprocessor("How the model writes tool calls.")] = "auto"
    max_logprobs: Annotated[Count, _preprocessor("The most alternatives per token that a request may ask for.")] = 20
    logprobs_mode: Annotated[
        Literal["raw_logprobs", "processed_logprobs"],
        _decode("Report the model's own logprobs, or those after forcing, penalties and temperature."),
    ] = "raw_logprobs"
    logits_processors: Annotated[
        tuple[str, ...], _decode("A logits processor of your own, as module:Class; repeatable.")
    ] = ()

    # LoRA adapters
    lora_modules: Annotated[
        tuple[Annotated[str, BeforeValidator(_as_json)], ...],
        Flag(
            "A PEFT adapter's folder or hub id, as NAME=PATH or as vLLM's JSON; repeatable.", ("preprocessor", *WORKERS)
        ),
    ] = ()
    max_loras: Annotated[Positive, _workers("Adapters in a worker's memory. Requests for others wait their turn.")] = 16
    enable_lora: Annotated[bool, _ignored("adapters are always available.")] = False
    max_lora_rank: Annotated[Positive | None, _ignored("an adapter may have any rank.")] = None
    max_cpu_loras: Annotated[Positive | None, _ignored("adapters past --max-loras are read from disk again.")] = None

    # Images and video
    allowed_media_domains: Annotated[
        tuple[str, ...], _preprocessor("A host that images and video may be fetched from; repeatable.")
    ] = ()
    max_media_bytes: Annotated[ByteSize, _preprocessor("The largest image or video file.")] = ByteSize(20 << 20)
    max_media_pixels: Annotated[Positive, _preprocessor("The most pixels in an image or a frame.")] = 64_000_000
    max_media_items: Annotated[Positive, _preprocessor("The most images and videos in a request.")] = 32
    limit_mm_per_prompt: Annotated[
        JsonText, _preprocessor('The most of each kind in a request, such as {"image": 4, "video": 0}.')
    ] = None
    mm_processor_kwargs: Annotated[
        JsonText, _preprocessor('How images and video are sized, such as {"max_pixels": 1003520, "fps": 1}.')
    ] = None
    enable_mm_output: Annotated[bool, Flag("Return replies as text and image parts.", ("gateway", "postprocessor"))] = (
        False
    )
    image_decoder_url: Annotated[str | None, _gateway("The service that turns image tokens into an image.")] = None
    image_decoder_timeout: Annotated[Seconds, _gateway("Seconds that the image decoder may take for an image.")] = 60
    image_token_ids: Annotated[
        Annotated[str, Field(pattern=r"^\d+-\d+$")] | None,
        Flag("The ids that stand for an image in a reply, as FIRST-LAST.", ("postprocessor",)),
    ] = None

    # Devices
    device: Annotated[
        Literal["auto", "cpu", "gpu"], _workers("auto takes NVIDIA GPUs if they can be used, and says why if not.")
    ] = "auto"
    tensor_library: Annotated[
        Literal["auto", "paddle", "torch"],
        _workers("What holds GPU memory. auto takes Paddle, or torch if that alone is built for CUDA.", only_on="gpu"),
    ] = "auto"
    gpu_ids: Annotated[
        tuple[Count, ...],
        _workers("A GPU to use, counted among those in CUDA_VISIBLE_DEVICES; repeatable. Default: any.", only_on="gpu"),
    ] = ()
    gpu_memory_utilization: Annotated[
        Fraction,
        Field(json_schema_extra={"type": ["number", "null"]}),  # None stands for the default
        _workers("The share of a GPU's memory for weights and KV. Its workers under `serve` divide it.", only_on="gpu"),
    ] = 0.9
    tensor_parallel_size: Annotated[
        Positive, _workers("Ranks per worker: processes that each hold a part of every layer, on a GPU of their own.")
    ] = 1
    enable_expert_parallel: Annotated[bool, _workers("Give each rank whole experts, not a part of each.")] = False

    # The engine
    ops: Annotated[
        Literal["tuned", "reference"],
        _workers("The batch-invariant kernels of the CPU or GPU backend, or plain Paddle operations."),
    ] = "tuned"
    quantization: Annotated[
        Literal["wint8", "wint4"] | None, _workers("Store the weights in 8 bits, or on CPUs in 4.")
    ] = None
    threads: Annotated[
        Positive | None,
        _workers("Threads per worker, or per rank of a group. Default: the cores it may use.", only_on="cpu"),
    ] = None
    max_num_seqs: Annotated[Positive, _workers("The most sequences that one worker runs at once.")] = 64
    max_num_batched_tokens: Annotated[
        Positive, _workers("The most tokens in one step; longer prompts get chunked prefill.")
    ] = 256
    block_size: Annotated[Literal[16, 32, 64, 128], Flag("Tokens per KV block.", ("preprocessor", *WORKERS))] = 16
    kv_cache_memory_bytes: Annotated[
        ByteSize | None, _workers("Each worker's KV pool, such as 2GiB. Default: sized from the model and memory.")
    ] = None
    enable_prefix_caching: Annotated[bool, _workers("Reuse the KV of prefixes seen before.")] = True
    kv_host_bytes: Annotated[
        ByteSize, _workers("Host memory in which each worker keeps KV below its pool, such as 16GiB.", only_on="gpu")
    ] = ByteSize(0)
    kv_disk_dir: Annotated[
        Path | None,
        BeforeValidator(lambda path: None if path == "" else path),  # as from an unset variable: not the working folder
        _workers("A folder that keeps KV across restarts. Workers and models may share it. Default: none."),
    ] = None
    kv_disk_bytes: Annotated[
        ByteSize, Field(ge=1 << 20), _workers("The most KV in --kv-disk-dir, of all its workers and models together.")
    ] = ByteSize(32 << 30)
    kv_transport: Annotated[
        Literal["auto", "frames", "nixl"],
        _workers(
            "auto uses shared memory or CUDA IPC on one host, and else frames over ZMQ; frames always does. "
            "nixl needs the nixl extra, and is not encrypted."
        ),
    ] = "auto"
    local_prefill_tokens: Annotated[
        Count,
        _decode(
            "Decode computes a prompt's uncached rest itself when it is at most this long, or when that is measured "
            "to be quicker than its KV transfer alone. With 0 it never does."
        ),
    ] = 16
    speculative_tokens: Annotated[
        Count, _decode("Speculative decoding by prompt lookup: the most draft tokens per step. The output is the same.")
    ] = 7
    step_timeout: Annotated[
        Seconds, _workers("Seconds that one step may take before the worker exits. 0 sets no limit.")
    ] = 7200
    cache_dir: Annotated[
        Path | None, _workers("Where compiled kernels and packed weights are kept. Default: ~/.cache/cleave.")
    ] = None
    max_cache_dir_bytes: Annotated[
        ByteSize,
        _workers("Past this size, the least recently used packed weights leave --cache-dir.", only_on="cpu"),
    ] = ByteSize(32 << 30)

    # Taken so that FastDeploy's and vLLM's command lines run; the start-up log says what each one does here.
    kv_cache_ratio: Annotated[Fraction | None, _ignored("blocks are paged on demand.")] = None
    enable_logprob: Annotated[bool, _ignored("logprobs are always available.")] = False

    # The HTTP and gRPC APIs
    host: Annotated[str, _gateway("The address that the HTTP and gRPC APIs listen on.")] = "127.0.0.1"
    port: Annotated[Port, _gateway("The HTTP port; 0 takes a free one.")] = 8000
    default_model: Annotated[
        str, _gateway("The served name that answers a request with no model. Default: the model that started first.")
    ] = ""
    grpc_port: Annotated[
        Port | None, _gateway("The port of the public gRPC API; 0 takes a free one. Default: --port plus one.")
    ] = None
    api_key: Annotated[tuple[str, ...], _gateway("A key that clients must present; repeatable.")] = ()
    admin_api_key: Annotated[
        tuple[str, ...], _gateway("A key that also sees every caller's requests; repeatable. Alone, it locks nothing.")
    ] = ()
    share_prefix_cache: Annotated[
        bool, _gateway("Let all API keys share one prefix cache. One can then find out another's prompts.")
    ] = False
    allowed_origins: Annotated[
        tuple[Annotated[str, AfterValidator(_origin)], ...],
        _gateway("An origin whose web pages may call the API (CORS), or *; repeatable, or a JSON list."),
    ] = ()
    allowed_hosts: Annotated[
        tuple[Annotated[str, AfterValidator(_host)], ...],
        _gateway(
            "A name that the Host header may have, besides localhost and IP addresses; repeatable, or a JSON list. "
            "Default: none on loopback without --api-key, else any."
        ),
    ] = ()
    rate_limit: Annotated[Positive | None, _gateway("Requests a minute for each API key, at each gateway.")] = None
    ssl_certfile: Annotated[Path | None, _gateway("A PEM certificate chain: serve HTTP and gRPC over TLS.")] = None
    ssl_keyfile: Annotated[Path | None, _gateway("The certificate's PEM private key.")] = None
    max_body_bytes: Annotated[ByteSize, _gateway("The largest request.")] = ByteSize(32 << 20)
    max_body_memory_bytes: Annotated[
        ByteSize, Field(ge=1 << 20), _gateway("Memory for all requests' bodies, as sent and as parsed; more wait.")
    ] = ByteSize(480 << 20)
    max_connections: Annotated[
        Annotated[int, Field(ge=8)], _gateway("Open connections to each API, if the limit on open files allows.")
    ] = 4096
    upload_timeout: Annotated[
        Timeout, _gateway("Seconds that a client may take for its headers, and may stall in its body.")
    ] = 20
    send_timeout: Annotated[Timeout, _gateway("Seconds that a client may leave its reply unread.")] = 60
    allow_special_tokens: Annotated[
        bool, _preprocessor("Read special-token text in a message as the token. Users can then forge turns.")
    ] = False

    # Overload and failure
    max_queued_requests: Annotated[Count, _gateway("Requests that may wait for each model; more get 429.")] = 512
    queue_timeout: Annotated[Seconds, _gateway("Seconds that a request may wait for a slot before it gets 429.")] = 300
    request_timeout: Annotated[Seconds | None, _gateway("Seconds that a request may take in all.")] = None
    recovery_timeout: Annotated[Seconds, _gateway("Seconds that a request waits for a missing service.")] = 120
    max_attempts: Annotated[
        Annotated[int, Field(ge=3)], _gateway("Workers that may die under a request in a row before it fails.")
    ] = 5
    shutdown_delay: Annotated[
        Seconds, _gateway("Seconds that a gateway still takes requests after SIGTERM, while load balancers catch up.")
    ] = 0
    grace_period: Annotated[Seconds, _all("Seconds that a service gives its requests after SIGTERM.")] = 20

    # The cluster
    redis_url: Annotated[
        str | None, _all("redis://, rediss://, unix:// or redis+sentinel://. `cleave serve` starts its own if unset.")
    ] = None
    redis_password: Annotated[str | None, _all("Redis's password as it is, unescaped, if the URL has none.")] = None
    cluster_name: Annotated[
        Annotated[str, Field(pattern=r"^[\w.-]+$")], _all("Keeps clusters that share one Redis apart.")
    ] = "cleave"
    cluster_secret: Annotated[
        Annotated[str, Field(min_length=16)] | None,
        _all("The secret behind mutual TLS between services. With its own Redis, `serve` draws one."),
    ] = None
    bind_host: Annotated[str, _all("The address that a service listens on for its peers.")] = "127.0.0.1"
    bind_port: Annotated[Port, _model("The port of a service's gRPC server; 0 takes a free one.")] = 0
    advertise_host: Annotated[str | None, _model("The address that peers dial. Default: --bind-host.")] = None
    kv_port: Annotated[Port, _workers("The ZMQ port for KV transfers; 0 takes a free one.")] = 0
    metrics_port: Annotated[
        Port | None,
        Flag("A plain HTTP port on --bind-host with /metrics, /health and /live, and no API key.", SERVICES),
    ] = None
    otlp_traces_endpoint: Annotated[str | None, _all("An OTLP/HTTP collector that gets one trace per request.")] = None
    log_format: Annotated[Literal["text", "json"], _all("Lines for people, or one JSON object a line.")] = "text"
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _all("The least that is logged.")] = "info"

    # `cleave serve` alone
    prefill: Annotated[Count, Flag("Prefill workers. With 0, decode computes text prompts itself.")] = 1
    decode: Annotated[Positive, Flag("Decode workers. A model that only embeds gets none.")] = 1
    prefill_tensor_parallel_size: Annotated[
        Positive | None, Flag("Ranks per prefill worker. Default: --tensor-parallel-size.")
    ] = None
    decode_tensor_parallel_size: Annotated[
        Positive | None, Flag("Ranks per decode worker. Default: --tensor-parallel-size.")
    ] = None
    preprocessors: Annotated[Positive, Flag("Preprocessors.")] = 1
    postprocessors: Annotated[Positive, Flag("Postprocessors.")] = 1

    @model_validator(mode="before")
    @classmethod
    def _apply_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in given.items() if value is not None or name != "gpu_memory_utilization"}
        return GPU_DEFAULTS | given if given.get("device") == "gpu" else given

    def changed(self, **changes: Any) -> Self:
        """Unlike a plain copy, it takes the defaults of its new device."""
        return self.model_validate(self.model_dump(exclude_unset=True) | changes)

    def without_effect(self, worker: "Settings") -> dict[str, str]:
        """Those of the given settings that do nothing for the worker that was made from them, each with the reason."""
        reasons = {}
        for name in sorted(self.model_fields_set):
            flag = declared(type(self).model_fields[name])
            if flag.ignored:
                reasons[name] = f"no effect: {flag.ignored}"
            elif flag.only_on and flag.only_on != worker.device:
                reasons[name] = f"no effect on a {worker.device.upper()}."
            elif (
                name == "enable_expert_parallel" and worker.enable_expert_parallel and worker.tensor_parallel_size == 1
            ):
                reasons[name] = "no effect with one rank per worker."
        return reasons

    def gpu_of(self, rank: int) -> int:
        return self.gpu_ids[rank] if self.gpu_ids else rank

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model,)

    @property
    def deployment_name(self) -> str:
        return self.deployment or self.model_names[0]

    def member_key(self, checkpoint_key: str) -> str:
        """Equal among the services that may share a request."""
        return f"{checkpoint_key}@{self.deployment}" if self.deployment else checkpoint_key

    @property
    def cache_folder(self) -> Path:
        try:
            return self.cache_dir or Path.home() / ".cache" / "cleave"
        except RuntimeError:
            raise StartupError("There is no home folder to keep caches in. Set HOME, or give cache_dir.") from None
