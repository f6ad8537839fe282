"""The manual's plot of prefill speed against KL."""

from matplotlib import rc_context
from matplotlib.figure import Figure


def draw(points, ours, tokens, path):
    """`points` has (KL, tokens a second) by name. Without a KL, a point is drawn as a level line."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*map(points.get, ours), strict=True), "o-", label="twinyoke")
    for name in ours:
        axes.annotate(name, points[name], (6, -12), textcoords="offset points", fontsize=8)
    peers = [name for name in points if name not in ours]
    for number, name in enumerate(peers, 1):
        kl, rate = points[name]
        if kl is None:
            axes.axhline(rate, linestyle=":", color=f"C{number}", label=f"{name} (KL not measured)")
        else:
            axes.plot(kl, rate, "s", color=f"C{number}", label=name)
    axes.margins(0.15)
    axes.set(
        xlabel="KL from the original, on a book (nats a token)", ylabel=f"Prefill of {tokens} (tokens/s)"
    )
    axes.set_ylim(bottom=0)
    axes.legend(fontsize=8, loc="lower right")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "twinyoke"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
