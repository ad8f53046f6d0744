"""The command line: arguments in, text out. Commands import what they need when they run, so `--help` is instant."""
