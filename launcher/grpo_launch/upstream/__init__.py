"""What each release of TRL, vLLM, transformers and DeepSpeed does, as data."""
