"""What the user wrote: the recipe, accelerate and DeepSpeed files and flags, read into a `Job`."""
