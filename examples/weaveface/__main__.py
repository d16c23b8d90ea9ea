"""`python -m weaveface`, which is also how `torchrun -m` starts it."""

from weaveface.cli import app

if __name__ == "__main__":
    app(prog_name="weaveface")
