"""`twinyoke ggml`: the commands of the llama.cpp backend."""
