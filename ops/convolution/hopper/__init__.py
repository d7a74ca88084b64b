"""Forward convolution in Gluon, for Hopper's copy engine (TMA) and warpgroup matrix instructions."""
