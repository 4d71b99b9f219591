"""What both producers that trace a PyTorch model share. Nothing here imports Optimum."""
