"""OneFlow's layer for a collective, which is refused."""

from rillflow.nn.modules.module import Module


class AllReduce(Module):
    """Raises, since it is configured by a message of OneFlow's runtime. Use `comm.all_reduce`."""

    def __init__(self, parallel_conf_str: str) -> None:
        raise NotImplementedError(
            "AllReduce takes a placement of OneFlow's runtime, which rillflow does not have;"
            " use comm.all_reduce"
        )
