"""How far a failed numerical comparison missed its tolerance."""


def measure_miss(exception: BaseException) -> float | None:
    """The worst element, as a multiple of its tolerance. None unless that is known, and finite."""
    return None
