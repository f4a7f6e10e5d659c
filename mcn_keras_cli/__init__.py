"""The `mcn` command. It lies outside `mcn_keras` so that `--help` need not import Keras."""

from mcn_keras_cli.commands import app


def main() -> None:
    app(prog_name="mcn")
