"""Print shell lines that switch the aliases: eval "$(python -m rillflow.mock_torch)"."""

import argparse
import shlex

from rillflow.mock_torch._settings import Settings, default_aliases, flag
from rillflow.mock_torch._switch import environment


def _main() -> None:
    parser = argparse.ArgumentParser("python -m rillflow.mock_torch", description=__doc__)
    parser.add_argument("action", nargs="?", choices=["enable", "disable"], default="enable")
    parser.add_argument("--lazy", action="store_true", help="give placeholders for missing names")
    parser.add_argument("--verbose", action="store_true", help="report those placeholders")
    parser.add_argument("--oneflow-only", action="store_true", help="leave PyTorch the real one")
    options = parser.parse_args()
    lazy, verbose = flag("lazy", options.lazy or None), flag("verbose", options.verbose or None)
    settings = Settings(default_aliases(options.oneflow_only), lazy, verbose)
    for name, value in environment(settings if options.action == "enable" else None).items():
        print(f"export {name}={shlex.quote(value)};" if value else f"unset {name};")


if __name__ == "__main__":
    _main()
