"""All reading of the world: packages, GPUs, host, model, tokenizer, data and scripts."""
