"""Packing version 1, restated. Stored checkpoints rely on this order staying as it is."""

MASK = 2**64 - 1


def splitmix64(seed, index):
    bits = (seed + (index + 1) * 0x9E3779B97F4A7C15) & MASK
    bits = ((bits ^ bits >> 30) * 0xBF58476D1CE4E5B9) & MASK
    bits = ((bits ^ bits >> 27) * 0x94D049BB133111EB) & MASK
    return bits ^ bits >> 31


def shuffled(items, seed):
    items = list(items)
    for count in range(len(items), 1, -1):
        other = splitmix64(seed, count) % count
        items[count - 1], items[other] = items[other], items[count - 1]
    return items


def steps_of(examples, training):
    """Each step's examples, for data that fits in one window."""
    capacity, per_step = training["tokens_per_micro_batch"], training["micro_batches_per_step"]
    steps = []
    for epoch in range(training["epochs"]):
        stream = splitmix64(training.get("seed", 0), epoch)
        packs, rooms = [], []  # Rooms are (room, pack), in the order of their last change.
        for example in sorted(shuffled(examples, stream), key=lambda e: -len(e["input_ids"])):
            length = len(example["input_ids"])
            if not any(room >= length for room, _ in rooms):
                rooms.append((capacity, len(packs)))
                packs.append([])
            room, pack = min((r for r in rooms if r[0] >= length), key=lambda r: r[0])
            rooms.remove((room, pack))
            rooms.append((room - length, pack))
            packs[pack].append(example)
        packs = shuffled(packs, stream ^ MASK)
        for first in range(0, len(packs), per_step):
            steps.append([example for pack in packs[first : first + per_step] for example in pack])
    return steps[: training.get("max_steps") or None]
