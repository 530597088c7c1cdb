"""matplotlib is an optional extra: without it the experiments still print their tables."""

import functools
from typing import Any


@functools.cache
def pyplot() -> Any:
    try:
        import matplotlib
    except ImportError:
        print("no figure drawn: pip install matplotlib")
        return None
    matplotlib.use("Agg")
    matplotlib.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    import matplotlib.pyplot

    return matplotlib.pyplot
