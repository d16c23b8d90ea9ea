"""The `weaveface` command and `python -m weaveface`, which is also how `torchrun -m` starts it."""

import sys
import warnings

_FOR_DETECTION = ("PIL", "pillow_heif", "rich", "safetensors", "typer")


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        from weaveface.cli import app

        app(prog_name="weaveface")
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        extra = "face" if package in _FOR_DETECTION else "all"
        sys.exit(f'error: this needs {package}. In weave-fusion\'s folder, run: pip install ".[{extra}]"')


if __name__ == "__main__":
    main()
