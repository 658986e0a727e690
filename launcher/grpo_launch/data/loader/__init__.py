"""`datasets.load_dataset`, in a child process: it takes a second to import, and its memory goes back when it ends."""
