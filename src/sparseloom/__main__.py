"""`python -m sparseloom`."""

from sparseloom.cli.main import main

main()
