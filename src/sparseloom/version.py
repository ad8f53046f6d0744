"""The package's version, which the build, the command line and manifests all read."""

__version__ = "0.1.0"
