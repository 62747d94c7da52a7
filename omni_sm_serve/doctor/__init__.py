"""What `omni-sm-serve doctor` looks at. It starts nothing and does not import torch."""
