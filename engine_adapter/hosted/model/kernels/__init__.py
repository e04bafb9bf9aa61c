"""What a GPU runs in place of the portable code. Only this folder imports Triton."""
