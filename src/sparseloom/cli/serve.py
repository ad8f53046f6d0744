"""`sparseloom serve`."""


def serve() -> None:
    raise NotImplementedError
