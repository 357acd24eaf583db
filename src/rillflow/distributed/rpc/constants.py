"""The defaults of RPC."""

DEFAULT_INIT_METHOD = "env://"
DEFAULT_NUM_WORKER_THREADS = 16
DEFAULT_RPC_TIMEOUT_SEC = 60.0
DEFAULT_SHUTDOWN_TIMEOUT = 0
UNSET_RPC_TIMEOUT = -1.0
"""As a call's `timeout`, it stands for the `rpc_timeout` of the options."""
