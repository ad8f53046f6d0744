"""`sparseloom diff`."""


def diff() -> None:
    raise NotImplementedError
