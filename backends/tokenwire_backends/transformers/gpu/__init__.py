"""The step on CUDA: paged attention in Triton, compiled layers, CUDA graphs and device sampling."""
