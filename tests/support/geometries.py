"""Convolutions that test the edges: the shapes of x and w, and the arguments of `support.conv_desc`."""

GEOMETRIES = {
    "plain": ([2, 16, 7, 9], [24, 16, 3, 3], {"pre": [1, 1]}),
    "one by one": ([3, 48, 5, 7], [80, 48, 1, 1], {}),
    "one by one, strided": ([2, 32, 7, 9], [16, 32, 1, 1], {"stride": [2, 2]}),
    "one by one, padded": ([2, 32, 3, 4], [16, 32, 1, 1], {"pre": [2, 1]}),
    "strided, odd sizes": ([2, 16, 11, 13], [16, 16, 3, 2], {"stride": [2, 3], "pre": [1, 0]}),
    "stride past the filter": ([1, 16, 23, 21], [16, 16, 2, 2], {"stride": [9, 5]}),
    "dilated": ([2, 16, 12, 9], [16, 16, 3, 3], {"dilation": [4, 2], "pre": [4, 1]}),
    "unequal padding, flipped": ([2, 16, 6, 7], [32, 16, 2, 3], {"pre": [0, 3], "post": [2, 1], "flip": True}),
    "padding past the filter": ([1, 16, 2, 3], [16, 16, 2, 2], {"pre": [9, 12], "post": [7, 11]}),
    "three channels": ([2, 3, 15, 15], [8, 3, 5, 5], {"stride": [2, 2], "pre": [2, 2]}),
    "odd channels": ([1, 21, 5, 5], [19, 21, 3, 3], {"pre": [1, 1]}),
    "single pixel": ([1, 32, 1, 1], [16, 32, 3, 3], {"pre": [1, 1]}),
    "single everything": ([1, 1, 1, 1], [1, 1, 1, 1], {}),
    "wide groups": ([2, 64, 5, 6], [128, 32, 3, 3], {"pre": [1, 1]}),
    "narrow groups": ([2, 12, 5, 6], [9, 4, 3, 3], {"pre": [1, 1], "flip": True}),
    "depthwise": ([2, 5, 6, 6], [10, 1, 3, 3], {"pre": [1, 1]}),
    "1-D": ([3, 16, 37], [16, 16, 5], {"stride": [2], "dilation": [2], "pre": [3], "post": [1], "flip": True}),
    "3-D": ([2, 16, 4, 5, 6], [16, 16, 3, 2, 3], {"stride": [1, 2, 1], "pre": [1, 0, 1], "flip": True}),
    "3-D, grouped": (
        [1, 64, 5, 3, 4],
        [64, 32, 2, 1, 3],
        {"stride": [2, 1, 1], "dilation": [2, 1, 1], "pre": [1, 0, 1]},
    ),
}
