"""Run the cases of `cases.py` on the best device, for any target and with any variants.

python -m tests.kernels.run_cases [NAME ...] [--target gpu] [--precision fp16] [--variants 0 1 -1]
"""

import argparse

from gpu_runtime import open_device
from tests.kernels.compare import NVIDIA_TARGETS, TARGETS, TOLERANCES, check, target_like
from tests.kernels.nvidia_cases import ALL_CASES


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ALL_CASES))
    parser.add_argument("--device")
    parser.add_argument("--target", choices=TARGETS | NVIDIA_TARGETS, default="native")
    parser.add_argument("--precision", choices=TOLERANCES, default="fp32")
    parser.add_argument("--variants", nargs="+", type=int, default=[None], help="positions in each kernel's list")
    arguments = parser.parse_args()
    device, failures = open_device(arguments.device), 0
    target = target_like(device, arguments.target)
    for name in arguments.names or ALL_CASES:
        case = ALL_CASES[name]()
        examples, options = case.examples(), case.options | {"precision": arguments.precision}
        for variant in arguments.variants:
            try:
                check(device, target, case.model, examples, variant=variant, **options)
            except Exception as error:
                failures += 1
                print(f"{name}, variant {variant}: {error.__class__.__name__}: {str(error)[:600]}", flush=True)
    print(f"{len(arguments.names or ALL_CASES)} cases on {device.name}, {failures} failures")
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
