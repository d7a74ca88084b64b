"""The buckets of batch sizes. All the sizes of one share their configs and their compiled kernels."""

import bisect

_LARGEST = (0, 1, 4, 16, 64, 128, 256)
_STEPS_PER_DOUBLING = 4  # beyond those


def bucket_of(batch: int) -> range:
    """The batch sizes that share a bucket with this one. Planning is for the last of them."""
    if batch <= _LARGEST[-1]:
        index = bisect.bisect_left(_LARGEST, batch)
        return range(_LARGEST[index - 1] + 1, _LARGEST[index] + 1)
    width = 2 ** ((batch - 1).bit_length() - 1) // _STEPS_PER_DOUBLING
    first = (batch - 1) // width * width + 1
    return range(first, first + width)


def typical_batches(largest: int) -> tuple[int, ...]:
    """The sizes by which a bucket's configs are judged: its largest and, before that, up to three more."""
    bucket = bucket_of(largest)
    if largest // 2 in bucket:
        return largest // 2, largest * 3 // 4, largest
    if largest > _LARGEST[-1]:  # a matmul's rows, which are seldom round, and decide how full its last wave is
        return tuple(bucket[len(bucket) // 4 - 1 :: len(bucket) // 4])
    return (largest,)


def buckets_over(batches: range) -> list[range]:
    """The buckets that hold these batch sizes, in order."""
    found = [bucket_of(batches.start)]
    while found[-1].stop < batches.stop:
        found.append(bucket_of(found[-1].stop))
    return found
