"""Sets reports of `tokenline bench --json` beside the machine's limit, as a chart. Needs matplotlib.

python -m benchmarks.chart --ceilings GB_PER_S GFLOP_PER_S -o chart.svg NAME=report.json ...
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from matplotlib import pyplot

from benchmarks.roofline import Ceilings, limit
from gpu_workers.models.registry import describe
from tokenline.bench.workloads import WORKLOADS
from tokenline.runtime.model_files import ModelFiles


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("reports", nargs="+", metavar="NAME=FILE")
    parser.add_argument("--ceilings", type=float, nargs=2, required=True, help="from benchmarks/ceilings.cpp")
    parser.add_argument("-o", "--output", required=True)
    flags = parser.parse_args()
    bytes_per_s, flops_per_s = (1e9 * ceiling for ceiling in flags.ceilings)
    ceilings = Ceilings(bytes_per_s, flops_per_s, flops_per_s)
    rates: defaultdict[str, dict[str, dict[str, float]]] = defaultdict(dict)
    for name, _, path in (given.rpartition("=") for given in flags.reports):
        report = json.loads(Path(path).read_text())
        rates[report["model"]][name] = {
            load: got["tokens_per_s"] for load, got in report["workloads"].items()
        }

    pyplot.rcParams |= {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    figure, (panels,) = pyplot.subplots(
        1, len(rates), figsize=(5.5 * len(rates), 3.6), squeeze=False, sharey=True
    )
    for panel, (model, servers) in zip(panels, rates.items(), strict=True):
        shape = describe(ModelFiles(model).config)
        limits = {name: limit(shape, load, ceilings) for name, load in WORKLOADS.items()}
        print(model, "limit:", {name: round(rate, 1) for name, rate in limits.items()})
        width = 0.84 / len(servers)
        for index, (server, measured) in enumerate(servers.items()):
            places = [list(limits).index(name) + (index + 0.5) * width - 0.42 for name in measured]
            bars = panel.bar(
                places, [100 * measured[name] / limits[name] for name in measured], width, label=server
            )
            panel.bar_label(bars, [f"{rate:.3g}" for rate in measured.values()], fontsize=7)
        panel.set_xticks(range(len(limits)), list(limits))
        panel.set(title=model.rpartition("/")[2], ylim=(0, 100))
    panels[0].set_ylabel("% of the limit (labels: tokens a second)")
    panels[0].legend(frameon=False, ncols=3, fontsize=8, loc="upper center")
    figure.savefig(flags.output, bbox_inches="tight", metadata={"Date": None})


if __name__ == "__main__":
    main()
