"""A user's names are shown as they are written."""

import pyro
import pyro.distributions as dist
from matplotlib import pyplot
from matplotlib.text import Text

from pyro_samplers import Langevin, MetropolisHastings, compare

SITE, LABELS = r"$\x$", [r"$\y$ <b>", "_walk"]


def test_names_stay_text_in_plots_and_html():
    def model():
        pyro.sample(SITE, dist.Normal(0.0, 1.0))

    kernels = dict(zip(LABELS, [Langevin, MetropolisHastings], strict=True))
    result = compare(model, kernels=kernels, num_samples=100, num_chains=1, disable_progbar=True)
    for plot in "marginals", "traces", "autocorrelation", "speed":
        figure = getattr(result, f"plot_{plot}")()
        figure.canvas.draw()
        shown = {text.get_text() for text in figure.findobj(Text)}
        pyplot.close(figure)
        assert shown >= set(LABELS if plot == "speed" else [SITE, *LABELS])
    assert r"$\y$ &lt;b&gt;" in result._repr_html_()
