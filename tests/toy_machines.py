"""Machines whose tasks take round numbers of seconds."""

from twinyoke.planning.machine import Machine

INSTANT = 1e30


def toy(*, cores=1, host=0.0, product=1.0, transfer=0.0, accelerators=1, memory=1e15, rates=None):
    """Each host task takes `host` seconds, each offloaded one `product`, each transfer `transfer`."""
    ops = ("matmul", "triangular", "factor", "lapack_factor", "lapack_solve")
    host_rates = {op: {"float64": (rates or {}).get(op, INSTANT)} for op in ops}
    engines = [
        {"name": "cores", "kind": "matrix", "units": cores, "launch": host, "rates": host_rates},
        {"name": "mover", "kind": "vector", "rates": {"copy": {"float64": INSTANT}}},
    ]
    offloaded = {"matmul": {"float64": (rates or {}).get("offloaded", INSTANT)}}
    card = {
        "memory_bytes": memory,
        "memory_bandwidth": INSTANT,
        "link": {"bandwidth": INSTANT, "latency": transfer},
        "engines": [{"name": "unit", "kind": "matrix", "launch": product, "rates": offloaded}],
    }
    return Machine.model_validate(
        {
            "format": 1,
            "name": "toy",
            "host": {"name": "host", "memory_bytes": 1e15, "memory_bandwidth": INSTANT, "engines": engines},
            "accelerators": [{"name": f"card{number}", **card} for number in range(accelerators)],
        }
    )
