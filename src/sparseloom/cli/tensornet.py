"""`sparseloom tensornet`."""

import typer

app = typer.Typer(no_args_is_help=True, help="Import and export TensorNet's checkpoints.")
