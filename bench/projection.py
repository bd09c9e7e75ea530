"""Prints docs/sharding.md's projection for the 27B. It is arithmetic, and measures nothing.

./dev exec python -m bench.projection 3293 3624 3786
"""

import argparse

from bench.workload import TOKENS_PER_MICRO_BATCH

LAYERS = 64
TABLE = 248320 * 5120
LAYER = (26_895_998_464 - 2 * TABLE) / LAYERS
GPUS_PER_HOST = 8
EFFICIENCY = 0.8
HOP_SECONDS = 5e-6
FORWARD_SHARE = 0.3
# Bytes a second in one direction. A host's rings spread over all of its network ports.
NVLINK = 450e9
NETWORKS = {
    "8 x 400 Gb/s": 400e9,
    "8 x 100 Gb/s": 100e9,
    "1 x 400 Gb/s": 50e9,
    "1 x 100 Gb/s": 12.5e9,
}

# Each collective's size: gathers in bf16, and reduce-scatters in fp32.
EXPOSED = [2 * TABLE, 2 * LAYER, 4 * LAYER, 4 * TABLE]
FORWARD = [2 * LAYER] * (LAYERS - 1) + [2 * TABLE]
BACKWARD = [2 * LAYER] * (LAYERS - 2) + [4 * LAYER] * (LAYERS - 1) + [4 * TABLE]


def project(gpus: int, rehearsed: float, network: float) -> float:
    rate = EFFICIENCY * (NVLINK if gpus <= GPUS_PER_HOST else min(NVLINK, network))

    def seconds(sizes: list[float]) -> float:
        return sum((gpus - 1) * (size / gpus / rate + HOP_SECONDS) for size in sizes)

    compute = TOKENS_PER_MICRO_BATCH / rehearsed
    forward = max(FORWARD_SHARE * compute, seconds(FORWARD))
    backward = max((1 - FORWARD_SHARE) * compute, seconds(BACKWARD))
    return TOKENS_PER_MICRO_BATCH / (forward + backward + seconds(EXPOSED))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speeds", nargs=3, type=float, help="rehearsed as one rank of 8, 16 and 32")
    rehearsed = dict(zip((8, 16, 32), parser.parse_args().speeds, strict=True))
    print(f"| GPUs | GB sent a step | {' | '.join(NETWORKS)} |\n|{'---:|' * (len(NETWORKS) + 2)}")
    for gpus in 8, 16, 32, 64, 128, 256:
        sent = sum(EXPOSED + FORWARD + BACKWARD) * (gpus - 1) / gpus
        speeds = (project(gpus, rehearsed[min(gpus, 32)], rate) for rate in NETWORKS.values())
        print(
            f"| {gpus} | {sent / 1e9:.0f} | {' | '.join(f'{round(s, -1):,.0f}' for s in speeds)} |"
        )


if __name__ == "__main__":
    main()
