"""gRPC's options between services: how a frozen peer is noticed, and how large a message may be."""

# gRPC's own threads answer pings, without the GIL. So a busy peer answers, and a stopped or cut-off one does not.
_PING_EVERY_MS = 1000
_PING_TIMEOUT_MS = 2500

_BOTH = (
    ("grpc.keepalive_time_ms", _PING_EVERY_MS),
    ("grpc.keepalive_timeout_ms", _PING_TIMEOUT_MS),
    ("grpc.http2.ping_timeout_ms", _PING_TIMEOUT_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    # The gateway limits what comes in; a prompt's logprobs or a video's pixels can be far larger than the request.
    ("grpc.max_receive_message_length", -1),
)

SERVER = (*_BOTH, ("grpc.http2.max_ping_strikes", 0), ("grpc.so_reuseport", 0))

CHANNEL = (
    *_BOTH,
    # Despite its name, this is how long a connection may take to open.
    ("grpc.min_reconnect_backoff_ms", _PING_EVERY_MS + _PING_TIMEOUT_MS),
    ("grpc.initial_reconnect_backoff_ms", 250),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.client_idle_timeout_ms", 60_000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
)
