from tests.table import tested_apart

tested_apart(
    "get_num_threads set_num_threads get_num_interop_threads set_num_interop_threads"
    " use_deterministic_algorithms are_deterministic_algorithms_enabled"
    " is_deterministic_algorithms_warn_only_enabled set_deterministic_debug_mode"
    " get_deterministic_debug_mode set_float32_matmul_precision get_float32_matmul_precision"
    " set_flush_denormal set_warn_always is_warn_always_enabled",
    "tensor/test_config.py",
)
