"""Refit the cost models that rank the tilings of a tensor-core product.

python -m bench.costs measure    on the GPU: time every tiling of some products, into a file
python -m bench.costs fit        anywhere: print new constants, and how well the old and the new ones choose
"""

import argparse
import re
from pathlib import Path

from bench.costs.products import PRODUCTS
from bench.costs.timings import Timings, measure
from gpu_runtime import NoDevice

KEPT = Path(__file__).with_name("timings.jsonl")


def report(timings: Timings) -> None:
    from bench.costs import fit  # It needs SciPy, which measuring does not.

    by_product = list(fit.contests_of(timings).values())
    contests = [contest for product in by_product for contest in product]
    if len(by_product) < 2:
        raise SystemExit("the file needs tensor-core timings of at least two products; measure on an NVIDIA GPU")
    print(f"{sum(map(len, contests))} timings of {len(by_product)} products on {timings.device}")
    refitted = fit.fit(contests)
    for old, new in zip(fit.SHIPPED, refitted, strict=True):
        print(f"\n{type(old).__name__:44}{'shipped':>10}{'refitted':>10}")
        for name, value in vars(old).items():
            print(f"  {name:42}{value:10.4g}{getattr(new, name):10.4g}")
    print(f"\n{'Time of the choice / the fastest tiling':44}{'default':>10}{'worst':>10}{'tuned':>10}")
    for title, quality in (
        ("shipped", fit.quality((contest, fit.SHIPPED) for contest in contests)),
        ("refitted", fit.quality((contest, refitted) for contest in contests)),
        ("refitted, on products left out of the fit", fit.held_out_quality(by_product)),
    ):
        print(f"  {title:42}" + "".join(f"{ratio:10.3f}" for ratio in quality))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["measure", "fit"])
    parser.add_argument("file", type=Path, nargs="?", default=KEPT, help="the timings (default: %(default)s)")
    parser.add_argument("--device", default="cuda", help="what to measure on (default: cuda)")
    parser.add_argument("--only", default="", metavar="REGEX", help="measure only the products whose names match")
    arguments = parser.parse_args()
    try:
        if arguments.step == "fit":
            if not arguments.file.exists():
                parser.error(f"{arguments.file} does not exist; write it with the step measure, on an NVIDIA GPU")
            report(Timings.read(arguments.file))
            return
        products = [product for name, product in PRODUCTS.items() if re.search(arguments.only, name)]
        if not products:
            parser.error(f"--only matches none of: {'; '.join(PRODUCTS)}")
        measure(arguments.device, products).write(arguments.file)
    except (NoDevice, OSError) as error:
        raise SystemExit(error) from None


if __name__ == "__main__":
    main()
