"""What runs inside a rank, around the script. The only package that may import torch."""
