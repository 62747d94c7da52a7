"""Makes diffusion pipelines faster, in named parts that each model's family selects."""
