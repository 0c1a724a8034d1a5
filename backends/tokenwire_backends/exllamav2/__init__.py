"""EXL2, GPTQ and float16 models on the dynamic generator of ExLlamaV2. It needs a GPU."""
