"""The batch loop and the sampler, shared by engines that bring no scheduler of their own."""
