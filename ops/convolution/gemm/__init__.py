"""Forward convolution as one matrix product per group. Three algorithms share a main loop, and differ in its gather."""
