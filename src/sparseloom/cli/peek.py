"""`sparseloom peek`."""


def peek() -> None:
    raise NotImplementedError
